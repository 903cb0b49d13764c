name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # Seven torch environments take about 50 GB, more than a standard hosted runner has free.
    runs-on: ${{ vars.CI_RUNNER || 'ubuntu-latest' }}
    container: python:3.12-bookworm # .ci/run installs with apt-get, as root.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
