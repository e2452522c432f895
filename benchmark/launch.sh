#!/usr/bin/env bash
# Runs a list of jobs, read from standard input as one "script.py flags" a line. For the options, see --help.
export PYTHON=${PYTHON:-python}
if ! command -v "$PYTHON" > /dev/null; then
  echo "There is no $PYTHON. Activate the environment that holds RePPO's libraries, or set PYTHON." >&2
  exit 1
fi
exec "$PYTHON" "$(dirname "$0")/launch.py" "$@"
