name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04, image: manylinux2_28-builder }
          - { machine: aarch64, runner: ubuntu-24.04-arm, image: manylinuxaarch64-builder }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the image and the releases of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
      # PyTorch builds its own wheels in these images, which have glibc 2.28 and nvcc.
      - name: Build the sdist and a wheel for each Python
        env:
          IMAGE: pytorch/${{ matrix.image }}:cuda13.0
        run: |
          pythons=(/opt/python/cp31{1-cp311,2-cp312,3-cp313,4-cp314,0-cp310}/bin/python)
          docker run --rm --volume "$PWD:/source" --workdir /source --env PIP_NO_CACHE_DIR=1 "$IMAGE" \
            make wheel PYTHON="${pythons[0]}" ARGS="${pythons[*]}"
      - name: The tag names the version
        run: test -f "dist/dwconv3d-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.machine }}
          path: ${{ matrix.machine == 'x86_64' && 'dist/*' || 'dist/*.whl' }}

  test:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        torch: [torch==2.11.0, torch]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          sparse-checkout: tests/install
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Install the wheel, and train with it
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          pip install --no-cache-dir "$TORCH" numpy
          pip install --no-index --only-binary :all: --find-links dist dwconv3d
          python -c "import dwconv3d._cuda"  # Without a GPU, nothing else would miss it.
          python -m dwconv3d check
          python -W error::UserWarning tests/install/main_job.py

  publish:
    needs: [ci, test]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: write # for the release's page
      id-token: write # for PyPI's trusted publishing
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          skip-existing: true # so that this job can run again
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md." dist/*.whl dist/*.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
