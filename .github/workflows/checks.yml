name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        session: [lint, typecheck, tests, integration, thorough, conformance, build, docs]
        python: ["3.11"]
        include:
          - { session: versions(2.11.0), python: "3.10" }
          - { session: versions(2.12.1), python: "3.12" }
          - { session: versions(2.14.1), python: "3.13" }
          - { session: versions(2.15.0), python: "3.13" }
          - { session: versions(2.16.0), python: "3.14" }
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/nox
        with:
          session: ${{ matrix.session }}
          python: ${{ matrix.python }}
