name: Environment
description: Restores one environment of scripts/matrix.py, and installs the system's packages.

inputs:
  name:
    description: A torch release such as 2.11, or a package such as vllm-0.11.
    required: true

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
        apt-get update -qq
        apt-get install -y -qq g++ chromium zstd
    - uses: actions/cache@v4
      with:
        path: ~/.cache/fusecheck/envs
        key: env-${{ inputs.name }}-${{ hashFiles('pyproject.toml', 'noxfile.py', 'scripts/matrix.py') }}
