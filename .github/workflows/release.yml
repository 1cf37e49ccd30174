# Builds the single file and the client's wheel, and publishes them with their checksums when a version is tagged.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Build
        run: |
          rustup toolchain install 1.95.0 --profile minimal
          RUSTUP_TOOLCHAIN=1.95.0 make dist

      - name: Check the version
        if: github.ref_type == 'tag'
        run: |
          version=$(dist/hpurun --version | cut -d' ' -f2)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but Cargo.toml has version $version"
            exit 1
          fi

      - name: Install the wheel
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index dist/*.whl
          "$RUNNER_TEMP/venv/bin/hpurun" manifest --user demo --cards 16 -- check

      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            dist/hpurun
            dist/*.whl
            dist/SHA256SUMS
          if-no-files-found: error

  # Only this job may write, and it runs none of the project's code.
  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" hpurun ./*.whl SHA256SUMS --verify-tag \
            --notes "CHANGELOG.md has the changes, and docs/guides/install.md says how to install these files."
