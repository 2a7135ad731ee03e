#compdef tensorctl
# Completion for zsh. Load it after compinit with: source <(tensorctl completion zsh)

_tensorctl() {
    local -a answer
    answer=("${(@f)$("${words[1]}" __complete "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)}")
    if [[ ${answer[1]} == files ]]; then
        compset -P '--[^=]#='
        _files
    else
        compadd -- "${(@)answer[2,-1]}"
    fi
}

if [[ ${funcstack[1]} == _tensorctl ]]; then
    _tensorctl "$@"
else
    compdef _tensorctl tensorctl
fi
