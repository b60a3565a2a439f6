name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  make:
    name: ${{ matrix.target }} on ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        target:
          [demo, test, test-untuned, test-slow, test-training, test-lowest, test-cuda-host, test-webgpu, lint, docs]
        include:
          - python: "3.13"
            target: test
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -qq -y graphviz libvulkan1 mesa-vulkan-drivers
      - run: make ${{ matrix.target }}
