# Sourced by the suites that need system packages.

# debian PACKAGE...: installs those that are missing, where this is Debian and we are root.
debian() {
    local package missing=()
    command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] || return 0
    for package; do
        dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes \
        --no-install-recommends "${missing[@]}"; } >/dev/null ||
        echo "Could not install ${missing[*]}" >&2
}

# Installs PoCL and gives it two devices, whose buffers hold 256 MiB so that tables need segments.
# Fails if there is no OpenCL runtime even so.
pocl() {
    debian pocl-opencl-icd ocl-icd-libopencl1 opencl-c-headers
    export POCL_DEVICES="pthread pthread" POCL_MEMORY_LIMIT=1 POCL_CACHE_DIR=$cache/pocl
    compgen -G '/etc/OpenCL/vendors/*.icd' >/dev/null && [ -e /usr/include/CL/cl.h ]
}
