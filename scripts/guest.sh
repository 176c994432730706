# shellcheck shell=bash
# Prepares and boots an emulated guest. scripts/rdma-vm and scripts/two-hosts source this file.
PATH=$PATH:/usr/sbin

cache=${RDMA_VM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rdma-vm}
repository=$(realpath "$(dirname "$0")/..")
case $(pwd -P)/ in "$repository"/*) ;; *) repository=$PWD ;; esac
share=$(realpath "${RDMA_VM_SHARE:-$repository}")
packages=(qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils
          ibverbs-providers ibverbs-utils librdmacm1 rdmacm-utils)

give_up() {
    echo "$(basename "$0"): $*" >&2
    exit 125
}

# Root, or sudo where it asks for no password.
apt_get() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo -n)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"
}

install_packages() {
    [ "$(dpkg --print-architecture 2>/dev/null)" = amd64 ] || give_up "the guest needs Debian on x86-64"
    dpkg -s "${packages[@]}" >/dev/null 2>&1 && return
    apt_get update && apt_get install -y --no-install-recommends "${packages[@]}" ||
        give_up "cannot install the guest's packages; run: sudo apt-get install ${packages[*]}"
}

# Debian 12 has 6.12 under a name of its own; from Debian 13 on, the default kernel will do.
kernel_package() {
    local name
    for name in linux-image-6.12-amd64 linux-image-amd64; do
        apt-cache depends "$name" 2>/dev/null | awk '/Depends: linux-image/ { print $2 }' | grep . && return
    done
}

# The kernel is unpacked, not installed: it never touches this machine's boot files.
unpack_kernel() {
    local image
    image=$(kernel_package) || { apt_get update && image=$(kernel_package); } ||
        give_up "apt offers no Debian kernel package"
    (cd "$cache" && apt-get download -qq "$image" 2>/dev/null && dpkg-deb -x linux-image-*.deb kernel && rm linux-image-*.deb)
    depmod -b "$cache/kernel" "$(ls "$cache/kernel/lib/modules")"
}

# Debian 12's own QEMU, 7.2, now and then corrupts the flags register of a guest that has network cards, and so
# crashes its kernel. That of the backports is unpacked instead, and uses the libraries of the installed one.
unpack_qemu() {
    local work=$cache/qemu.part
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
               -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
    rm -rf "$work" && mkdir -p "$work/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian" \
        "bookworm-backports main" >"$work/sources.list"
    (cd "$work" && "${apt[@]}" update && "${apt[@]}" -t bookworm-backports download qemu-system-{x86,data} seabios) 2>"$work/log" ||
        give_up "cannot download QEMU from Debian's backports:"$'\n'"$(cat "$work/log")"
    for package in "$work"/*.deb; do dpkg-deb -x "$package" "$work/root"; done
    mv "$work/root" "$cache/qemu" && rm -rf "$work"
}

# Unpacks the modules after $1, and those that they need, into the folder $1. The file "order" there
# lists them in the order of loading.
unpack_modules() {
    local folder=$1 module
    mkdir -p "$folder"
    modprobe -d "$cache/kernel" -S "$(ls "$cache/kernel/lib/modules")" --show-depends -a "${@:2}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            xz -dc "$module" >"$folder/$(basename "$module" .xz)"
            basename "$module" .xz >>"$folder/order"
        done
}

build_initramfs() {
    local root=$cache/initramfs
    mkdir -p "$root"/{bin,host}
    cp /bin/busybox "$root/bin/"
    unpack_modules "$root/modules" 9pnet_virtio 9p crc32_generic veth sch_netem rdma_rxe rdma_ucm ib_umad
    cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done
nine="-t 9p -o trans=virtio,version=9p2000.L,msize=512000"
mount -t tmpfs root /host && cd /host
mkdir -p usr proc sys dev tmp run/job
for folder in bin sbin lib lib64; do ln -s "usr/$folder" "$folder"; done
mount $nine,ro,cache=loose usr usr
mount $nine job run/job
cp -a run/job/etc etc
mount -t proc proc proc
mount -t sysfs sys sys
mount -t configfs none sys/kernel/config
mount -t devtmpfs dev dev
mkdir dev/shm && mount -t tmpfs shm dev/shm
ln -s /proc/self/fd dev/fd
mkdir -p ".$(cat run/job/cwd)"
mount $nine,cache=mmap work ".$(cat run/job/cwd)"
exec switch_root /host /bin/bash /run/job/guest
INIT
    chmod +x "$root/init"
    (cd "$root" && find . | cpio -o -H newc --quiet) >"$cache/initramfs.part"
    mv "$cache/initramfs.part" "$cache/initramfs.cpio"
}

# Installs and builds what the cache lacks.
prepare() {
    mkdir -p "$cache"
    {
        flock 9
        install_packages
        if [ ! -d "$cache/qemu" ] && grep -qx VERSION_CODENAME=bookworm /etc/os-release; then unpack_qemu; fi
        [ -f "$cache/initramfs.cpio" ] || { rm -rf "$cache/kernel" "$cache/initramfs"; unpack_kernel; build_initramfs; }
    } 9>"$cache/lock" >&2
}

# Prints the warnings in the kernel's log on standard input, and fails if there are none.
kernel_warnings() {
    # Packets out of order make rxe_completer warn. That is excused once a test has announced them.
    sed '/reordering on purpose/,$ { /WARNING: .* rxe_completer+/d }' |
        grep -E -A 30 '\] (WARNING:|BUG:|Oops|INFO: task .* blocked)'
}

# Fills the folder $1, which its guest sees as /run/job. The guest's first process runs the set-up
# below, and then the script on standard input.
write_job() {
    local job=$1
    mkdir -p "$job/etc"
    printf '%s' "$share" >"$job/cwd"
    cp -a /etc/{libibverbs.d,ld.so.cache,alternatives,passwd,group} "$job/etc/"
    printf '127.0.0.1 localhost\n::1 localhost\n' >"$job/etc/hosts"
    cat >"$job/guest" <<GUEST
export PATH=/usr/local/bin:/usr/bin:/usr/sbin HOME=/tmp
$(for name in ${CI+CI} "${!RINGWAY_@}" "${!RUST_@}"; do printf 'export %s=%q\n' "$name" "${!name}"; done)
ulimit -l unlimited
ulimit -Hn 524288
chmod 1777 /tmp
ip link set lo up
cd $(printf %q "$(pwd -P)")
GUEST
    cat >>"$job/guest"
}

# Replaces this shell with the guest of the job in the folder $1. It has $2 processors unless
# RDMA_VM_CPUS is set. Further arguments go to QEMU.
exec_guest() {
    local job=$1 qemu=(qemu-system-x86_64) unpacked=$cache/qemu/usr
    [ ! -d "$unpacked" ] || qemu=("$unpacked/bin/qemu-system-x86_64" -L "$unpacked/share/qemu" -L "$unpacked/share/seabios")
    exec timeout --foreground "${RDMA_VM_TIMEOUT:-600}" "${qemu[@]}" \
        -accel tcg,thread=multi -cpu max -smp "${RDMA_VM_CPUS:-$2}" -m "${RDMA_VM_MEM:-2G}" \
        -nodefaults -nic none -display none -no-reboot \
        -kernel "$cache"/kernel/boot/vmlinuz-* -initrd "$cache/initramfs.cpio" \
        -append 'console=ttyS0 quiet no_timer_check panic=-1 mitigations=off' \
        -serial "file:$job/console" \
        -virtfs local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=$share,mount_tag=work,security_model=none,multidevs=remap" \
        -virtfs "local,path=$job,mount_tag=job,security_model=none" "${@:3}" </dev/null
}

# Gives up on the guest $2, whose job is in the folder $1.
give_up_without_status() {
    give_up "$2 ended without a status (timed out or crashed); its console:"$'\n'"$(tail -n 40 "$1/console")"
}
