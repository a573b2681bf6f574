# This passes actionlint, and has never run on GitHub.
#
# Set the repository variable GPUMART_TEST_DATA_URL to a .tar.gz of the real inputs that
# docs/development.md describes, with jobs/, attestation/ and the others at its top.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The wider tests need root on Debian 12, with Node.js 20 and Python 3.11. Their engines make
    # namespaces and cgroups, and keep images in /tmp, which therefore cannot be an overlay.
    container:
      image: node:20-bookworm
      options: --privileged --cgroupns=host --init
      volumes:
        - /tmp
    defaults:
      run:
        shell: bash
    env:
      CARGO_INCREMENTAL: "0"
      CARGO_TERM_COLOR: always
      GPUMART_TEST_DATA: /opt/gpumart-test-data
    steps:
      - name: Fetch the real inputs
        env:
          URL: ${{ vars.GPUMART_TEST_DATA_URL }}
        run: |
          if [ -z "$URL" ]; then
            echo "::error::The repository variable GPUMART_TEST_DATA_URL is not set." \
              "Set it to a .tar.gz of the real inputs that docs/development.md describes."
            exit 1
          fi
          mkdir -p "$GPUMART_TEST_DATA"
          curl --fail --silent --show-error --location --retry 3 --output "$RUNNER_TEMP/data.tar.gz" "$URL"
          tar --extract --no-same-owner --file "$RUNNER_TEMP/data.tar.gz" --directory "$GPUMART_TEST_DATA"
          for folder in jobs/skypilot jobs/akash attestation nvidia-smi cluster-trace; do
            if [ ! -d "$GPUMART_TEST_DATA/$folder" ]; then
              echo "::error::The archive at GPUMART_TEST_DATA_URL has no $folder at its top."
              exit 1
            fi
          done

      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install Debian's packages
        run: |
          apt-get -qq update
          DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
            dpkg-dev python3-venv zstd

      - uses: dtolnay/rust-toolchain@master
        with:
          toolchain: "1.95"
          components: clippy, rustfmt

      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true

      - name: Run .ci/run
        run: |
          # The checkout belongs to the runner's user, and this is root.
          git config --global --add safe.directory "$PWD"
          CARGO_TARGET_DIR=$PWD/target .ci/run

  wheel:
    strategy:
      matrix:
        runner: [ubuntu-22.04, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: dtolnay/rust-toolchain@master
        with:
          toolchain: "1.95"

      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"

      - uses: Swatinem/rust-cache@v2

      - name: Build the wheel, and test what needs no market
        run: |
          wheel=$(scripts/build-wheel)
          pip install "$wheel" --requirement python/tests/requirements.txt
          python -m pytest python/tests/test_{data,options,worker}.py

      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: target/wheels/*.whl
