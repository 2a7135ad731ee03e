# Completion for bash. Load it with: source <(tensorctl completion bash)

_tensorctl() {
    local line=${COMP_LINE:0:COMP_POINT} words=() kind word
    # Bash breaks COMP_WORDS at colons and equals signs, so the line is split again here.
    # Without -r, read takes the backslashes out of escaped spaces.
    # shellcheck disable=SC2162
    read -a words <<<"${line//[\"\']/}"
    [[ $line == *[^\\][[:space:]] ]] && words+=("")
    local current=${words[${#words[@]} - 1]}
    # Bash replaces only what follows the last such character, so the rest is cut from each word.
    local kept=${current%"${2//\\/}"}

    COMPREPLY=()
    {
        IFS= read -r kind
        while IFS= read -r word; do
            printf -v word %q "${word#"$kept"}"
            COMPREPLY+=("$word")
        done
    } < <("$1" __complete "${words[@]:1}" 2>/dev/null)
    [[ $kind == files ]] && compopt -o default
    return 0
}

complete -F _tensorctl tensorctl
