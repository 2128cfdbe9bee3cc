# Compiles a model for CUDA on a runner with no GPU, checks its answers, and uploads the module.
# Copy it to .github/workflows, and set the repository variables KILN_REPOSITORY (owner/name) and KILN_REF.
name: Compile the model
on: [push, workflow_dispatch]

permissions:
  contents: read

env:
  MODEL: model.onnx
  FLAGS: --target cuda --arch sm_80,sm_90
  KILN_CACHE_DIR: .cache/kernels

jobs:
  compile:
    runs-on: ubuntu-24.04
    container: debian:12
    defaults:
      run:
        shell: bash
    steps:
      - name: Install Git
        run: apt-get update && apt-get install -y git git-lfs ca-certificates
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.KILN_REPOSITORY }}
          ref: ${{ vars.KILN_REF }}
          path: kiln
      - uses: actions/cache@v4
        with:
          path: |
            .cache
            ~/.cache/ccache
          key: kiln-${{ github.sha }}
          restore-keys: kiln-

      - name: Build Kiln and its simulator of the CUDA driver
        run: kiln/tools/bootstrap build kiln cuda_sim
      - name: Compile
        run: |
          mkdir -p module
          read -ra flags <<<"$FLAGS"
          kiln/build/bin/kiln compile "$MODEL" "${flags[@]}" -o module/model.so --manifest module/model.json
      # This compiles the same bytes again, from the cache, and runs their kernels' source on the CPU.
      - name: Verify
        run: |
          read -ra flags <<<"$FLAGS"
          LD_LIBRARY_PATH=kiln/build/cuda-sim kiln/build/bin/kiln verify "$MODEL" "${flags[@]}"

      - uses: actions/upload-artifact@v4
        with:
          name: module
          path: module
