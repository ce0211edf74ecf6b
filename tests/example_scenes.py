"""Plays the stand-ins for Unity's example scenes in this process, without a trainer."""

from typing import NamedTuple

import numpy as np
from shared_files import shared_file

from unity_rl.envs.settings import Parameters


class Episode(NamedTuple):
    """One agent's."""

    area: int
    team: int
    reward: float
    group_reward: float
    steps: int
    interrupted: bool


def make_scene(scene_type, areas=1, seed=0, **values):
    """``values`` are environment parameters."""
    parameters = Parameters(scene_type.parameter_names)
    for name, value in values.items():
        parameters.set(name, lambda value=value: value, str(value))
    return scene_type(areas, np.random.default_rng(seed), parameters)


def step(scene, actions):
    """Give every agent the same or its own actions, and return the entries up to its next decision.

    A new scene asks for its first decision with ``scene.advance()``.
    """
    size = scene.continuous_actions + len(scene.branches)
    agents = np.flatnonzero(scene.present)
    scene.decide(agents, np.broadcast_to(actions, (len(agents), size)))
    batches = scene.advance()
    while batches[-1].done:
        batches += scene.advance()
    return batches


class RandomPolicy:
    def __init__(self, scene, seed=0):
        self.scene, self.random = scene, np.random.default_rng(seed)

    def __call__(self, entries):
        count, branches = len(entries.agents), self.scene.branches
        logits = np.zeros((count, sum(branches)))
        if entries.forbidden is not None:
            logits[entries.forbidden] = -np.inf
        continuous = self.random.uniform(-1, 1, (count, self.scene.continuous_actions))
        return np.hstack([continuous, self.sample(logits)])

    def sample(self, logits):
        noisy = logits + self.random.gumbel(size=logits.shape)
        branches = np.split(noisy, np.cumsum(self.scene.branches)[:-1], axis=1)
        return np.stack([branch.argmax(axis=1) for branch in branches], axis=1)

    def forget(self, agents):
        pass


class UnityModel(RandomPolicy):
    """A model of ../shared/unity/onnx, in today's format or the old one."""

    def __init__(self, scene, name, seed=0):
        import onnxruntime

        super().__init__(scene, seed)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        onnxruntime.set_seed(seed)
        self.session = onnxruntime.InferenceSession(shared_file(f"unity/onnx/{name}.onnx"), options)
        self.inputs = {each.name: each.shape for each in self.session.get_inputs()}
        self.outputs = [each.name for each in self.session.get_outputs()]
        size = self.inputs.get("recurrent_in", [0])[-1]
        self.memory = np.zeros((scene.present.size, 1, size), np.float32)

    def __call__(self, entries):
        seen = [each / 255 if each.dtype == np.uint8 else each for each in entries.observations]
        vectors = [each for each in seen if each.ndim == 2]
        pictures = [each for each in seen if each.ndim == 4]
        allowed = np.ones((len(entries.agents), sum(self.scene.branches)))
        feed = {
            **{f"obs_{index}": each for index, each in enumerate(seen)},
            **{f"visual_observation_{index}": each for index, each in enumerate(pictures)},
            "vector_observation": np.hstack(vectors) if vectors else None,
            "action_masks": allowed if entries.forbidden is None else ~entries.forbidden,
            "recurrent_in": self.memory[entries.agents],
        }
        feed = {name: feed[name].astype(np.float32) for name in self.inputs}
        results = dict(zip(self.outputs, self.session.run(None, feed), strict=True))
        if "recurrent_out" in results:
            self.memory[entries.agents] = results["recurrent_out"]
        discrete = results["discrete_actions"]
        if discrete.shape[1] != len(self.scene.branches):  # the old format's log-probabilities
            discrete = self.sample(discrete)
        return np.hstack([results.get("continuous_actions", discrete[:, :0]), discrete])

    def forget(self, agents):
        self.memory[agents] = 0


def play(scene, policies, episodes):
    """Each agent's first ``episodes`` episodes. ``policies`` is one, or a list with one a team."""
    if not isinstance(policies, list):
        policies = [policies]
    teams = np.tile(scene.teams, scene.areas)
    totals, counts, finished = np.zeros((len(teams), 3)), np.zeros(len(teams), int), []
    while counts.min() < episodes:
        for entries in scene.advance():
            agents = entries.agents
            # As in the trainer, the reward before an episode's first decision does not count.
            earned = np.stack([entries.rewards, entries.group_rewards], axis=1)
            totals[agents, :2] += earned * (totals[agents, 2:] > 0)
            if not entries.done:
                totals[agents, 2] += 1
                actions = np.stack([policy(entries) for policy in policies])
                scene.decide(agents, actions[teams[agents] % len(policies), range(len(agents))])
                continue
            for agent in agents[(counts[agents] < episodes) & (totals[agents, 2] > 0)]:
                reward, group_reward, steps = totals[agent]
                place = agent // len(scene.teams), teams[agent]
                finished.append(Episode(*place, reward, group_reward, steps, entries.interrupted))
                counts[agent] += 1
            totals[agents] = 0
            for policy in policies:
                policy.forget(agents)
    return finished


def mean_return(scene_type, model=None, areas=8, episodes=1, **values):
    """Own and group rewards together, of the model with this name or of random play."""
    scene = make_scene(scene_type, areas, **values)
    policy = UnityModel(scene, model) if model else RandomPolicy(scene)
    return np.mean([each.reward + each.group_reward for each in play(scene, policy, episodes)])
