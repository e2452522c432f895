name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    name: ${{ matrix.libraries }} libraries, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", libraries: oldest, torch: torch==2.13.0 }
          - { python: "3.12", libraries: newest, torch: torch }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the CPU build of torch, which is several GB smaller
        run: python3 -m venv .venv && .venv/bin/pip install "${{ matrix.torch }}" --index-url https://download.pytorch.org/whl/cpu
      - name: Install the lower bounds of requirements.txt
        if: matrix.libraries == 'oldest'
        run: sed 's/>=/==/' requirements.txt | .venv/bin/pip install --requirement /dev/stdin
      - run: .ci/run
        env:
          TORCH: ${{ matrix.torch }}
