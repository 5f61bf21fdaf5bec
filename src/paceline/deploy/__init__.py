"""From a checkpoint to a robot: the policy server and the ONNX export."""
