_jobctl() {
  local line=${COMP_LINE:0:COMP_POINT}
  # Bash starts a new word at a colon, and wire names hold colons.
  local word=${line##* } IFS=$'\n'
  local typed=${word%"$2"}
  COMPREPLY=($(_JOBCTL_COMPLETE=$line "$1" 2>/dev/null))
  COMPREPLY=("${COMPREPLY[@]#"$typed"}")
}
complete -o default -F _jobctl jobctl
