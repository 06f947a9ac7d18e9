"""Batch inference over a data set with Ray Data, for work that outgrows one machine.

    pip install "ray[data]"
    python examples/batch_ray.py                                  # a small model on made-up rows
    python examples/batch_ray.py model.onnx rows/ results/        # Parquet, with a column for each input

The model is compiled once. It reaches the workers pickled, as machine code and packed weights, so they need neither
the compiler nor the file. Ray runs on this machine alone unless --address names a cluster; if that has processors of
several kinds, give a .tsm file that was built with --cpu for the oldest.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import tensmith


class Predictor:
    """Each of Ray's workers makes one, and gives it batch after batch."""

    def __init__(self, shipped):
        import ray

        self.model = ray.get(shipped)

    def __call__(self, batch):
        inputs = {port.name: np.asarray(batch[port.name], port.dtype) for port in self.model.inputs}
        # The other columns, such as an id, stay with their rows.
        return {name: column for name, column in batch.items() if name not in inputs} | self.model.run(inputs)


def small_model():
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        g (float[n, 64] features) => (float[n, 10] scores) {
            p = MatMul(features, first) h = Relu(p) q = MatMul(h, second) scores = Softmax(q) }""")
    random = np.random.default_rng(0)
    for name, shape in {"first": (64, 256), "second": (256, 10)}.items():
        weight = random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def start_ray(address, cores):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.
    import ray

    if address:
        ray.init(address)
        return ray
    # Without a dashboard, Ray's API server only gathers usage statistics. Even with those off it asks the cloud
    # providers' metadata services where it is, and no option stops that, so it is not started.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=cores, include_dashboard=False, _node_ip_address="127.0.0.1")
    return ray


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="MODEL ROWS RESULTS", help="ONNX or .tsm, then two folders")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--address", help="of a running Ray cluster")
    arguments = parser.parse_args(argv)
    if len(arguments.files) not in (0, 3):
        parser.error("give a model, a folder of rows and a folder for the results, or none of them")
    source, rows, results = arguments.files or (small_model(), None, None)
    opener = tensmith.load if rows and source.endswith(".tsm") else tensmith.compile
    model = opener(source, threads=arguments.threads)

    # Reading and writing need a slot beside the workers'.
    ray = start_ray(arguments.address, arguments.workers * arguments.threads + 1)
    try:
        if rows:
            data = ray.data.read_parquet(rows)
        else:
            features = np.random.default_rng(1).standard_normal((20_000, 64), np.float32)
            data = ray.data.range(len(features)).map_batches(lambda b: b | {"features": features[b["id"]]})
        predictions = data.map_batches(
            Predictor,
            fn_constructor_args=(ray.put(model),),
            batch_size=arguments.batch,
            compute=ray.data.ActorPoolStrategy(size=arguments.workers),
            num_cpus=arguments.threads,
        )
        with tempfile.TemporaryDirectory() as temporary:
            began = time.perf_counter()
            predictions.write_parquet(folder := str(Path(results or temporary).absolute()))
            written = ray.data.read_parquet(folder)
            print(
                f"{written.count():,} rows through {arguments.workers} workers in {time.perf_counter() - began:.1f} s"
            )
            if rows:
                return 0
            found = written.take_batch(len(features))
    finally:
        ray.shutdown()
    error = np.abs(found["scores"] - model(features)[found["id"]]).max()
    print(f"The largest difference from one call in this process is {error:.1e}")
    return 0 if error <= 1e-5 and len(set(found["id"])) == len(features) else 1


if __name__ == "__main__":
    sys.exit(main())
