#!/usr/bin/env bash
# `qemu.sh DIR` makes DIR/python, an AArch64 Python with this project, under qemu-user. QEMU_CPU picks its processor.
# It needs micromamba, and Debian's packages qemu-user and libc6-arm64-cross.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
home=$(mkdir -p "$1" && cd "$1" && pwd)

micromamba create -qy -p "$home/tools" -c conda-forge uv
micromamba create -qy -p "$home/env" -c conda-forge --platform linux-aarch64 python=3.12
"$home/tools/bin/uv" pip install -q --python python3 --python-version 3.12 --python-platform aarch64-manylinux_2_28 \
  --target "$home/env/lib/python3.12/site-packages" -c "$project/requirements-dev.txt" -e "$project" onnxruntime pytest

# qemu looks here first for every file. ONNX Runtime crashes on the host's list of processors.
mkdir -p "$home/root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$home/root/lib"
for n in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$n"
  printf 'CPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n'
done >"$home/root/proc/cpuinfo"

cat >"$home/python" <<END
#!/usr/bin/env bash
# Tests start Pythons of their own, and sys.executable must lead them back here. SVE would only slow qemu down.
export PYTHONEXECUTABLE="$home/python" PYTHONHOME="$home/env" QEMU_CPU="\${QEMU_CPU:-max,sve=off,pauth=off}"
exec qemu-aarch64 -L "$home/root" "$home/env/bin/python3.12" "\$@"
END
chmod +x "$home/python"
