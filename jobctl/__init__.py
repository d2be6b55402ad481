"""Find, explain and requeue the background jobs that a deploy stranded."""
