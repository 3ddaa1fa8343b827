# One run of a session: restores the state on stdin, runs $1, and appends the new state to the same
# file, as the directory and a script, each ended by NUL. It uses builtins only.
exec 2>&1 {__sg_file}<&0 </dev/null

__sg_save() {
    [[ ${__sg_saved-} ]] && return
    __sg_saved=1
    builtin local __sg_name __sg_flags="$-" __sg_options="$SHELLOPTS" IFS=$' \t\n:'
    builtin set +aeuvx
    builtin printf '%s\0' "$PWD"
    # First, because they decide how the functions are parsed.
    builtin shopt -p
    builtin shopt -u nocasematch
    for __sg_name in $(builtin compgen -v); do
        case $__sg_name in
            BASH_ENV) builtin declare -p BASH_ENV ;;
            __sg_* | _ | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | EPOCH*TIME | \
                EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | PIPESTATUS | PPID | PWD | \
                RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID) ;;
            *) builtin declare -p "$__sg_name" ;;
        esac
    done
    for __sg_name in $(builtin compgen -A function -X '__sg_*'); do
        builtin declare -f "$__sg_name"
    done
    builtin declare -Fx
    builtin alias -p
    builtin umask -p
    # Options take effect with the command itself, so that they trace and stop nothing else.
    [[ $__sg_flags == *e* ]] && __sg_options+=:errexit
    builtin printf '__sg_set="set'
    builtin printf ' -o %s' $__sg_options
    builtin printf ';"\n\0'
} >&"$__sg_file"

shopt -s expand_aliases
IFS= read -r -d '' -u "$__sg_file" __sg_state
__sg_command=$1
set --
# All on one line: it is parsed before the session's aliases exist, and errors count lines from 1.
__sg_run='builtin eval "$__sg_state" 2>/dev/null;'
__sg_run+='builtin trap "{ __sg_save; } 2>/dev/null" EXIT;'
__sg_run+='builtin eval "${__sg_set-}builtin eval \"\$__sg_command\"";'
# The command may have put a trap of its own in place of that one.
__sg_run+='{ __sg_code=$?; __sg_save; } 2>/dev/null;'
__sg_run+='builtin exit "$__sg_code"'
