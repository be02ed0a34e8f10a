#!/bin/bash
# Builds DIR/python, an AArch64 CPython under qemu-user that has these packages. Usage: setup.sh DIR PACKAGE...
# It needs Debian, and installs nothing on the system.
set -euo pipefail
dir=$(realpath -m "$1")
shift
mkdir -p "$dir"/apt/{lists/partial,archives/partial} "$dir/root"
: > "$dir/apt/status"
apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$dir/apt/lists"
     -oDir::State::status="$dir/apt/status" -oDir::Cache="$dir/apt" -oDebug::NoLocking=1 -oAPT::Sandbox::User="$(id -un)")
"${apt[@]}" update || true  # Third-party sources may have no arm64.
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for deb in "$dir"/apt/archives/*.deb; do dpkg -x "$deb" "$dir/root"; done
[[ -e $dir/root/lib ]] || ln -s usr/lib "$dir/root/lib"  # Debian 13 and later.
version=$(readlink "$dir/root/usr/bin/python3")
version=${version#python}

python3 -m pip install -q --upgrade --no-compile --no-warn-conflicts --target "$dir/site" --python-version "$version" \
    --only-binary :all: --platform manylinux2014_aarch64 $(printf -- '--platform manylinux_2_%d_aarch64 ' {17..36}) "$@"

# QEMU 7 shows the guest the host's /proc/cpuinfo, from which LLVM and the peers choose their code. Give each core its own.
v82="atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
for core in "cortex-a53 d03" "cortex-a72 d08" "cortex-a55 d05 $v82" "cortex-a76 d0b $v82" "max d49 $v82 i8mm"; do
    read -r name part more <<< "$core"
    board=$dir/boards/$name
    mkdir -p "$board"/{proc,sys/devices/system/cpu}
    ln -sfn ../../root/lib "$board/lib"
    ln -sfn ../../root/usr "$board/usr"
    for n in 0 1; do
        printf 'processor\t: %s\nFeatures\t: fp asimd evtstrm crc32 cpuid %s\n' $n "$more"
        printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: 0x%s\nCPU revision\t: 1\n\n' $part
    done > "$board/proc/cpuinfo"
    for file in possible present online; do echo 0-1 > "$board/sys/devices/system/cpu/$file"; done
done

cat > "$dir/python" <<END
#!/bin/bash
# CORE names the board, and QEMU_ARGS holds the emulator's other options.
export PYTHONPATH=$dir/site PYTHONHOME=$dir/root/usr PYTHONPYCACHEPREFIX=$dir/pycache ORT_DISABLE_TELEMETRY=1
unset PYTHONDONTWRITEBYTECODE
# QEMU 7 has no A55, whose instructions are the A76's. -0 makes sys.executable this script, for child processes.
exec qemu-aarch64 -cpu \${CORE/a55/a76} \$QEMU_ARGS -L $dir/boards/\$CORE -0 $dir/python \\
    $dir/root/usr/bin/python$version "\$@"
END
chmod +x "$dir/python"
