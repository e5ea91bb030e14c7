#!/bin/sh
# Compare dualutils with other packages, each in an environment of its own:
#   port         du.port on the torch and Flax models of transformers 4.57.1, in .venv-port
#   gan-metrics  the image scores against pytorch-gan-metrics, in .venv-peers (about 6 GB)
# Name one to run it alone; other arguments go to pytest.
# Once .venv-peers exists, the benchmarks time that peer too.
set -eu
cd "$(dirname "$0")/../.."

# install FOLDER PIP_ARGUMENTS...
install() {
    folder=$1
    shift
    wanted="$* $(cat pyproject.toml constraints.txt | cksum)"
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
        [ -x "$folder/bin/pip" ] || "${PYTHON:-python3}" -m venv "$folder"
        "$folder/bin/pip" install --quiet "$@"
        echo "$wanted" > "$folder/installed"
    fi
}

port() {
    # 4.57 is the last line of transformers with Flax models. The frameworks are the suite's own.
    # shellcheck disable=SC2046
    install .venv-port --editable . transformers==4.57.1 pytest hypothesis \
        $(grep -E '^(torch|jax|jaxlib|flax|optax)==' constraints.txt)
    DUALUTILS_TEST_PEERS=port .venv-port/bin/python -m pytest tests/peers "$@"
}

gan_metrics() {
    # 0.5.4 holds no code. Each torchvision works with one torch only.
    install .venv-peers --editable . torch==2.14.1 torchvision==0.29.1 \
        pytorch-gan-metrics==0.5.3 pytest hypothesis
    DUALUTILS_TEST_PEERS=1 .venv-peers/bin/python -m pytest tests/peers "$@"
}

case "${1:-}" in
    port) shift; port "$@" ;;
    gan-metrics) shift; gan_metrics "$@" ;;
    *) port "$@"; gan_metrics "$@" ;;
esac
