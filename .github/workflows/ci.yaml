# Tests each change. A tag vVERSION also publishes the images and the charts; docs/contributing.md has the settings.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Install the programs that tests need
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends libibverbs1 chromium curl jq prometheus
          micromamba create -y -q -p "$PWD/.venv/tools" -c conda-forge \
            seaweedfs=4.18 valkey-server=9.1 kubernetes-helm=4.2 actionlint shellcheck
      - run: .venv/tools/bin/actionlint -shellcheck .venv/tools/bin/shellcheck .github/workflows/*
      - run: make lint
      - run: make test

  version:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: check
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          : "${REGISTRY:?set this repository variable to HOST/NAMESPACE}"
          version=$(PYTHONPATH=runtime/splitserve python3 -c 'import version; print(version.__version__)')
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but runtime/splitserve/version.py says $version"
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"

  images:
    needs: [test, version]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      matrix:
        include:
          - {name: splitserve-operator, file: operator, accelerator: "", suffix: ""}
          - {name: splitserve, file: runtime, accelerator: cuda, suffix: ""}
          - {name: splitserve, file: runtime, accelerator: cpu, suffix: -cpu}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      IMAGE: ${{ vars.REGISTRY }}/${{ matrix.name }}:${{ needs.version.outputs.version }}${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the CUDA libraries
        if: matrix.accelerator == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        env:
          FILE: containers/${{ matrix.file }}.Containerfile
          ACCELERATOR: ${{ matrix.accelerator }}
        run: |
          docker build -f "$FILE" ${ACCELERATOR:+--build-arg "ACCELERATOR=$ACCELERATOR"} -t "$IMAGE" .
          docker run --rm "$IMAGE" --help
      - name: Push
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          docker push "$IMAGE"

  charts:
    needs: [version, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Package, with this release's images as the operator's defaults
        run: |
          sed -i -e "s|^image: \"\"|image: $REGISTRY/splitserve-operator:$VERSION|" \
            -e "s|^  image: \"\"|  image: $REGISTRY/splitserve:$VERSION|" charts/splitserve-operator/values.yaml
          helm template charts/splitserve-operator --kube-version 1.34.0 > /dev/null
          helm package --destination dist charts/*
      - name: Push
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          for chart in dist/*.tgz; do
            helm push "$chart" "oci://$REGISTRY/charts"
          done
