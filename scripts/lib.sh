# shellcheck shell=bash
# Shared functions: logging, and installing missing Debian packages.

log_step() {
    printf '\n==> %s\n' "$*"
}

exit_with_error() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

has_command() {
    command -v "$1" >/dev/null
}

missing_packages=()

# require_command COMMAND PACKAGE: adds PACKAGE to missing_packages if COMMAND is not on the PATH.
require_command() {
    has_command "$1" || missing_packages+=("$2")
}

require_build_tools() {
    has_command cargo || exit_with_error "cargo is missing; install Rust from https://rustup.rs"
    if ! { has_command cc && has_command c++ && has_command make; }; then
        missing_packages+=(build-essential)
    fi
    # pingora builds zlib-ng with CMake.
    require_command cmake cmake
}

# Debian's nodejs package is older than the required version, so it is not installed automatically.
require_node() {
    local required_major_version=26 installed_version
    installed_version=$(node --version 2>/dev/null) || installed_version=none
    if ! [[ $installed_version =~ ^v([0-9]+) ]] || ((BASH_REMATCH[1] < required_major_version)) || ! has_command npm; then
        exit_with_error "the tests need Node.js $required_major_version or newer with npm (found: $installed_version); install it from https://nodejs.org/en/download, or run: nvm install $required_major_version"
    fi
}

install_missing_packages() {
    ((${#missing_packages[@]})) || return 0
    has_command apt-get || exit_with_error "apt-get is not available; install the equivalents of these Debian packages: ${missing_packages[*]}"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    if ((EUID != 0)); then
        has_command sudo || exit_with_error "as root, run: apt-get install ${missing_packages[*]}"
        apt=(sudo "${apt[@]}")
    fi
    log_step "Installing with apt-get: ${missing_packages[*]}"
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends "${missing_packages[@]}"
    missing_packages=()
}
