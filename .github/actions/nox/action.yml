name: nox
description: Runs one session of noxfile.py, with torch's builds for the CPU.
inputs:
  session:
    description: The session's name.
    required: true
  argument:
    description: One argument for it.
    default: ""
  python:
    description: The Python to run it with.
    default: "3.11"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python }}
    - shell: bash
      run: |
        pip install nox
        nox --error-on-missing-interpreters -s "$SESSION" -- ${ARGUMENT:+"$ARGUMENT"}
      env:
        SESSION: ${{ inputs.session }}
        ARGUMENT: ${{ inputs.argument }}
        # A tenth of the size of those on PyPI.
        PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
