name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # test-hosts and test-slurm need root, so they are left to .ci/run.
        target: [lint, test, test-oracle, test-libero, test-slow, test-kills, test-install]
    env:
      PYTHON: python3.11
      KILLS: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - name: Make room for two CUDA builds of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install system packages
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq -y --no-install-recommends ffmpeg libegl1 libgl1 libgl1-mesa-dri
      - run: make ${{ matrix.target }}
