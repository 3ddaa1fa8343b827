# The same as bash.sh for any other shell, which can list only its exported variables.
exec 2>&1 8<&0 </dev/null

__sg_save() {
    [ "${__sg_saved-}" ] && return
    set +aeux
    __sg_saved=1
    printf '%s\0' "$PWD"
    unset PWD
    export -p
    printf 'umask %s\n\0' "$(umask)"
} >&8

__sg_state=
while IFS= read -r __sg_line; do
    __sg_state="$__sg_state$__sg_line
"
done <&8
__sg_command=$1
shift
{
    command eval "$__sg_state" 2>/dev/null
    trap '{ __sg_save; } 2>/dev/null' EXIT
    eval "$__sg_command" 8>&-
    { __sg_code=$?; __sg_save; } 2>/dev/null
    exit "$__sg_code"
}
