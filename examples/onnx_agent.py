"""Runs an exported policy with onnxruntime and numpy alone. Copy this file to the robot's computer.

    python examples/onnx_agent.py policy.onnx

In your control loop, call `agent.reset()` before each episode and `agent.act(observation)` at each frame.
"""

import json
import sys
from collections import deque

import numpy as np
import onnxruntime

NOISE = ("noise", "step_noise")


class OnnxAgent:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        notes = self.session.get_modelmeta().custom_metadata_map
        self.fps, self.frames, self.ensembling = (
            json.loads(notes[name]) for name in ("fps", "n_obs_steps", "temporal_ensemble_coeff")
        )
        self.sensors = [each for each in self.session.get_inputs() if each.name not in NOISE]
        self.noises = [each for each in self.session.get_inputs() if each.name in NOISE]
        self.reset()

    def reset(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.history = deque(maxlen=self.frames)
        self.queue = deque()
        self.chunks = deque(maxlen=self.session.get_outputs()[0].shape[0])

    def act(self, observation):
        """Vectors in the dataset's units and uint8 (H, W, C) images, under the dataset's names -> one action."""
        # Copies, since cameras reuse their buffers. An image of another type than uint8 is left to be refused.
        frame = {
            each.name: np.array(observation[each.name], np.float32 if each.type == "tensor(float)" else None)
            for each in self.sensors
        }
        for name, values in frame.items():
            if values.dtype == np.float32 and not np.isfinite(values).all():
                raise ValueError(f"{name} is {values}, which isn't finite. Check the sensor.")
        self.history.extend([frame] * (1 if self.history else self.frames))
        if not self.queue:
            chunk = self.predict()
            self.queue.extend(chunk if self.ensembling is None else [self.ensemble(chunk)])
        return self.queue.popleft()

    def predict(self):
        inputs = {each.name: self.random.standard_normal(each.shape, np.float32) for each in self.noises}
        for each in self.sensors:
            frames = np.stack([np.atleast_1d(frame[each.name]) for frame in self.history])
            inputs[each.name] = frames if self.frames > 1 else frames[0]
        (chunk,) = self.session.run(["action"], inputs)
        if not np.isfinite(chunk).all():
            raise ValueError("The policy's actions aren't finite. Check the observation's units.")
        return chunk

    def ensemble(self, chunk):
        """ACT's temporal ensembling: a mean of what each chunk so far predicted for this frame."""
        self.chunks.append(chunk)
        predictions = [earlier[len(self.chunks) - 1 - i] for i, earlier in enumerate(self.chunks)]
        return np.average(predictions, axis=0, weights=np.exp(-self.ensembling * np.arange(len(predictions))))


if __name__ == "__main__":
    agent = OnnxAgent(sys.argv[1])
    at_rest = {each.name: np.zeros(each.shape[agent.frames > 1 :], np.uint8) for each in agent.sensors}
    print("action", *(f"{value:.3f}" for value in agent.act(at_rest)))
