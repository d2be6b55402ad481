function __jobctl_complete
    set -l found (env _JOBCTL_COMPLETE=(commandline -cp | string collect) jobctl 2>/dev/null)
    string join \n -- $found
    set -q found[1]; or __fish_complete_path (commandline -ct)
end
complete -c jobctl -f -a '(__jobctl_complete)'
