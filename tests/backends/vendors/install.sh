#!/usr/bin/env bash
# Usage: install.sh FOLDER NAME...
# Makes FOLDER/NAME/python, or node, for each runtime that the tests run outside ptqflow's environment.
set -euo pipefail
mkdir -p "$1"
root=$(cd "$1" && pwd)
project=$(cd "$(dirname "$0")/../../.." && pwd)
python=$project/.venv/bin/python
shift

packages() {
  "$python" -m pip install --quiet --no-warn-conflicts --only-binary :all: --target "$home/packages" "$@"
}

# A python that sees only these packages and any `borrowed`, and no network but its own loopback.
launcher() {
  cat >"$home/python" <<SCRIPT
#!/bin/sh
export PYTHONPATH="$home/packages${borrowed:+:$borrowed}" DO_NOT_TRACK=1 CI=true ORT_DISABLE_TELEMETRY=1
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "\$@"' - $(printf '"%s" ' "$@") -S "\$@"
SCRIPT
  chmod +x "$home/python"
}

# Debian's arm64 Python, unpacked with apt state of its own, so the system does not change.
arm_system() {
  local apt=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
    -o "Dir::State=$home/apt" -o "Dir::State::status=$home/apt/status" -o "Dir::Cache=$home/apt")
  mkdir -p "$home/apt/lists/partial" "$home/apt/archives/partial" "$home/system/proc"
  touch "$home/apt/status"
  apt-get "${apt[@]}" update
  apt-get "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6 >/dev/null
  for archive in "$home"/apt/archives/*.deb; do dpkg-deb --extract "$archive" "$home/system"; done
  [ -e "$home/system/lib" ] || ln -s usr/lib "$home/system/lib"
  rm -r "$home/apt"
  # ONNX Runtime reads this as it is imported, and crashes on an x86 one.
  for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$core"
    printf 'CPU variant\t: 0x0\nCPU part\t: 0xd0c\nCPU revision\t: 0\n\n'
  done >"$home/system/proc/cpuinfo"
}

for name in "$@"; do
  home=$root/$name
  borrowed=
  rm -rf "$home"
  mkdir "$home"
  case $name in
  vendors)
    packages --constraint "$project/constraints.txt" onnxruntime-qnn==2.7.0 openvino==2026.5.1 \
      tensorrt-rtx-cu13-bindings==1.7.1.116 tensorrt-rtx-cu13-libs==1.7.1.116
    launcher "$python"
    ;;
  onnxruntime-*)
    packages --no-deps "onnxruntime==${name#*-}" numpy==1.26.4
    launcher "$python"
    ;;
  arm)
    arm_system
    version=$(readlink "$home/system/usr/bin/python3")
    packages --no-deps --python-version "${version#python}" --constraint "$project/constraints.txt" \
      --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 onnxruntime numpy
    launcher qemu-aarch64 -cpu neoverse-n1 -L "$home/system" "$home/system/usr/bin/$version"
    ;;
  libraries)
    # The libraries whose preprocessing ptqflow follows. NumPy, SciPy, Pillow, OpenCV and the like
    # are borrowed from ptqflow's environment, to save installing them twice.
    packages --no-compile --constraint "$project/constraints.txt" torch==2.13.0
    packages --no-compile --no-deps torchvision==0.28.0 transformers==5.27.1 timm==1.0.32 \
      sentence-transformers==6.3.0 ultralytics==8.4.190 regex==2026.12.32 safetensors==0.8.0 \
      typer==0.31.1 shellingham==1.5.4
    borrowed=$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
    launcher "$python"
    ;;
  loaders)
    # The libraries that load export folders. Optimum needs a transformers older than that of
    # `libraries`, whose PyTorch is borrowed.
    packages --no-compile --no-deps optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 \
      huggingface-hub==0.36.2 tokenizers==0.22.2 onnxruntime-genai==0.18.0
    borrowed=$root/libraries/packages:$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
    launcher "$python"
    ;;
  litert)
    # LiteRT's own quantizer, for benchmarks/litert.py. The interpreter and Vela are borrowed.
    packages --no-deps ai-edge-quantizer==0.10.0 absl-py immutabledict litert-lm-builder
    borrowed=$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
    launcher "$python"
    ;;
  web)
    # The packages' own scripts would only download CUDA's libraries.
    npm install --prefix "$home" --ignore-scripts --no-package-lock --no-audit --no-fund --silent \
      @huggingface/transformers@4.3.2
    cat >"$home/node" <<'SCRIPT'
#!/bin/sh
ORT_DISABLE_TELEMETRY=1 exec unshare --map-root-user --net node "$@"
SCRIPT
    chmod +x "$home/node"
    ;;
  rknn)
    # The toolkit asks for a PyTorch and an OpenCV that it does not need.
    packages torch==2.13.0 protobuf==4.25.4 numpy==1.26.4 onnx==1.18.0 onnxruntime==1.26.0 \
      opencv-python-headless==4.11.0.86 psutil ruamel.yaml scipy tqdm fast-histogram 'setuptools<80'
    packages --no-deps rknn-toolkit2==2.5.0
    launcher "$python"
    ;;
  *)
    echo "There is no runtime called $name." >&2
    exit 2
    ;;
  esac
done
