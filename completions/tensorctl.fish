# Completion for fish. Load it with: tensorctl completion fish | source

function __tensorctl_complete
    set -l words (commandline --current-process --cut-at-cursor --tokenize)
    set -l current (commandline --current-token --cut-at-cursor | string unescape)
    set -l answer (command $words[1] __complete $words[2..] "$current" 2>/dev/null)
    if test "$answer[1]" = files
        __fish_complete_path "$current"
    else
        string join \n -- $answer[2..]
    end
end

complete --command tensorctl --no-files --arguments '(__tensorctl_complete)'
