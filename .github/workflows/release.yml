name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/checks.yml
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/nox
        with:
          session: build
          argument: ${{ github.ref_name }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
  # Only this job can publish, and it runs none of the repository's code.
  publish:
    needs: [checks, build]
    runs-on: ubuntu-latest
    strategy:
      max-parallel: 1
      matrix:
        project: [fakepg, disttypes, pipecomm, fakepg-suite] # The last pins the others.
    environment: pypi-${{ matrix.project }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: built
      - run: mkdir dist && mv built/"${PROJECT//-/_}"-* dist
        env:
          PROJECT: ${{ matrix.project }}
      - uses: pypa/gh-action-pypi-publish@release/v1
