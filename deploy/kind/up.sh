#!/bin/sh
# A kind cluster with gpufence on SIMULATED GPUs. Needs docker and kind. Run it with `make kind`.
set -eu
for program in docker kind; do
  command -v "$program" >/dev/null || { echo "make kind needs $program on PATH" >&2; exit 2; }
done
mkdir -p .cache/kind
kubeconfig="$PWD/.cache/kind/kubeconfig"

docker build --file deploy/Dockerfile --tag localhost/gpufence:e2e .
kind get clusters | grep -qx gpufence \
  || kind create cluster --config deploy/kind/cluster.yaml --kubeconfig "$kubeconfig" --wait 2m
kind export kubeconfig --name gpufence --kubeconfig "$kubeconfig"
kind load docker-image localhost/gpufence:e2e --name gpufence
.venv/bin/python -m devtools.e2e.release "$kubeconfig"

cat <<END
gpufence is running on simulated GPUs.
  Use it:     export KUBECONFIG=$kubeconfig
  Test it:    .venv/bin/pytest tests/e2e --kubeconfig=$kubeconfig -k "not test_upgrade"
  Remove it:  kind delete cluster --name gpufence
END
