name: nightly

on:
  schedule:
    - cron: "23 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [nightly, frameworks, sanitize, fuzz]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/nox
        with:
          session: ${{ matrix.session }}
