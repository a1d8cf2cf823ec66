"""Learning runs of the examples, beside Stable-Baselines3 with the same settings. docs/training.md has the results.

    python benchmarks/training.py run dqn sac ppo --seeds 0 1 2
    python benchmarks/training.py run iql short-sac short-sac-with-file --expert FILE
    python benchmarks/training.py report

Each run is a process of its own on one thread, and its CPU time counts from that process's start, imports included.
Both libraries are then scored alike, off the clock: the best actions, on episodes with seeds 0 to 49.
Runs that are already in the results file are skipped, and one of ours that was cut short goes on.
Needs the `bench` extra.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

EXAMPLES = Path(__file__).parents[1] / "examples"
OURS, THEIRS = "replaystore", "Stable-Baselines3"
EPISODES = 50
SMOOTHING = 20

TO_THE_END = ["stop=null", "evaluation_interval=null", f"metrics_num_episodes_for_smoothing={SMOOTHING}"]
PLAIN_DQN = ["double_q=false", "dueling=false", "n_step=1", "replay_buffer_config.prioritized_replay=false"]
EARLY_SAC = ["steps=5000", "min_sample_timesteps_per_iteration=500", "evaluation_interval=1"]
ZOO_PPO = ["num_epochs=20", "gamma=0.98", "lambda=0.8"]  # RL Baselines3 Zoo's, where the recurrent example has its own
ONE_UPDATE_A_ROUND = ["rollout_fragment_length=auto", "training_intensity=null", "evaluation_duration=10"]
ONE_STEP = [*ONE_UPDATE_A_ROUND, "n_step=1", "steps=300000", "stop=null"]
UNIFORM = "replay_buffer_config={capacity: 1000000, training_starts: 18000, prioritized_replay: false}"
ONE_PROCESS = ["num_env_runners=0", "num_envs_per_env_runner=5", "evaluation_interval=null", "evaluation_num_workers=0"]
NORMALIZED = "actions_in_input_normalized=true"


class Experiment(NamedTuple):
    example: str
    overrides: list[str]
    libraries: tuple[str, ...] = (OURS,)


EXPERIMENTS = {
    "prioritized-dqn": Experiment("cartpole_dqn", []),
    "dqn": Experiment("cartpole_dqn", [*TO_THE_END, *PLAIN_DQN, "steps=50000"], (OURS, THEIRS)),
    "sac": Experiment("pendulum_sac", TO_THE_END, (OURS, THEIRS)),
    "ppo": Experiment("cartpole_ppo", TO_THE_END, (OURS, THEIRS)),
    "zoo-recurrent-ppo": Experiment("cartpole_recurrent_ppo", [*TO_THE_END, *ZOO_PPO], (OURS, THEIRS)),
    "recurrent-ppo": Experiment("cartpole_recurrent_ppo", []),
    "zoo-memoryless-ppo": Experiment(
        "cartpole_recurrent_ppo", [*TO_THE_END, *ZOO_PPO, "model.use_lstm=false", "model.fcnet_hiddens=[64]"]
    ),
    "iql": Experiment("pendulum_iql", ["input=EXPERT", NORMALIZED]),
    "short-sac": Experiment("pendulum_sac", EARLY_SAC, (OURS, THEIRS)),
    "short-sac-with-file": Experiment("pendulum_sac", [*EARLY_SAC, "input={EXPERT: 0.5, sampler: 0.5}", NORMALIZED]),
    "lunarlander": Experiment("lunarlander_sac", []),
    "lunarlander-fewer-updates": Experiment("lunarlander_sac", [*ONE_UPDATE_A_ROUND, "steps=400000"]),
    "lunarlander-prioritized": Experiment("lunarlander_sac", ONE_STEP),
    "lunarlander-uniform": Experiment("lunarlander_sac", [*ONE_STEP, UNIFORM], (OURS, THEIRS)),
    "lunarlander-one-process": Experiment("lunarlander_sac", [*ONE_STEP, UNIFORM, *ONE_PROCESS]),
    "adamw-dqn": Experiment("cartpole_dqn_adamw", []),
}

FIGURES = {
    "learning": {
        "DQN, CartPole": ["dqn"],
        "SAC, Pendulum": ["sac"],
        "PPO, CartPole": ["ppo"],
        "PPO, CartPole without velocities": ["zoo-recurrent-ppo", "zoo-memoryless-ppo"],
    },
    "evaluations": {
        "Prioritized DQN, CartPole": ["prioritized-dqn"],
        "SAC, Pendulum, and an expert's file": ["short-sac-with-file", "short-sac"],
        "IQL, Pendulum (a step is an update)": ["iql"],
    },
    "lunarlander": {
        "SAC, LunarLander, the example": ["lunarlander"],
        "An update a round, with priorities": ["lunarlander-prioritized"],
        "An update a round, uniform draws": ["lunarlander-uniform"],
        "The same, in one process": ["lunarlander-one-process"],
    },
}


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def run_ours(example: Path, overrides: list[str]) -> dict[str, Any]:
    from replaystore.trainers import evaluate, train

    result = train(example, overrides)
    seconds = cpu_seconds()
    lines = [json.loads(line) for line in (result.run_dir / "metrics.jsonl").read_text().splitlines()]
    evaluations = [{"steps": line["steps"], **line["evaluation"]} for line in lines if "evaluation" in line]
    return {
        "steps": result.steps,
        "updates": result.metrics["updates"],
        "cpu_s": seconds,
        "return": evaluate(result.run_dir, EPISODES)["episode_reward_mean"],
        "training": curve_of(lines),
        "evaluations": curve_of(evaluations),
    }


def curve_of(lines: list[dict[str, Any]]) -> list[tuple[int, float]]:
    return [(line["steps"], round(line["episode_reward_mean"], 1)) for line in lines if "episode_reward_mean" in line]


def their_model(config: Any, env: Any) -> Any:
    """The same settings under Stable-Baselines3's names."""
    import stable_baselines3 as sb3
    import torch

    from replaystore.trainers.config.value_types import value_at

    def scheduled(value: Any) -> Any:
        return (lambda left: value_at(value, (1 - left) * config.steps)) if isinstance(value, list) else value

    model = config.model
    network = {
        "net_arch": model.fcnet_hiddens + model.head_fcnet_hiddens,
        "activation_fn": {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[model.fcnet_activation],
    }
    options = dict(seed=config.seed, gamma=config.gamma, learning_rate=scheduled(config.lr), policy_kwargs=network)
    if config.algorithm == "ppo":
        options |= dict(n_steps=config.fragment_length, batch_size=config.minibatch_size, n_epochs=config.num_epochs)
        options |= dict(gae_lambda=config.lambda_, clip_range=scheduled(config.clip_param))
        if not model.use_lstm:
            return sb3.PPO("MlpPolicy", env, **options)
        from sb3_contrib import RecurrentPPO

        network["lstm_hidden_size"] = model.lstm_cell_size
        return RecurrentPPO("MlpLstmPolicy", env, **options)

    intensity = config.training_intensity
    options |= dict(
        batch_size=config.train_batch_size,
        buffer_size=config.replay_buffer_config.capacity,
        learning_starts=config.num_steps_sampled_before_learning_starts,
        train_freq=config.fragment_length,
        gradient_steps=round(config.fragment_length * intensity / config.train_batch_size) if intensity else 1,
        target_update_interval=config.target_network_update_freq or 1,
        tau=config.tau,
    )
    if config.algorithm == "sac":
        return sb3.SAC("MlpPolicy", env, ent_coef=f"auto_{config.initial_alpha}", **options)
    return sb3.DQN(
        "MlpPolicy",
        env,
        max_grad_norm=config.grad_clip,
        exploration_final_eps=config.exploration_config.final_epsilon,
        exploration_fraction=config.exploration_config.epsilon_timesteps / config.steps,
        **options,
    )


def run_theirs(example: Path, overrides: list[str]) -> dict[str, Any]:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from replaystore.trainers.collection.environments import EnvMaker
    from replaystore.trainers.config.reader import read_trials

    config = read_trials(example, overrides)[0].config
    make_env = EnvMaker.of(config)
    envs = make_vec_env(make_env, config.num_envs)
    filtered = getattr(config, "observation_filter", None) == "MeanStdFilter"
    if filtered:
        envs = VecNormalize(envs, norm_reward=config.normalize_rewards, gamma=config.gamma)
    model, curve = their_model(config, envs), []

    def note_returns(*_: object) -> bool:
        if model.num_timesteps % 1000 == 0 and model.ep_info_buffer:
            latest = list(model.ep_info_buffer)[-config.metrics_num_episodes_for_smoothing :]
            curve.append((model.num_timesteps, round(statistics.fmean(episode["r"] for episode in latest), 1)))
            print(*curve[-1], file=sys.stderr)
        return True

    model.learn(config.steps, note_returns)
    seconds, env, total = cpu_seconds(), make_env(), 0.0
    for seed in range(EPISODES):
        obs, state, over = env.reset(seed=seed)[0], None, False
        while not over:
            action, state = model.predict(envs.normalize_obs(obs) if filtered else obs, state, deterministic=True)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, over = total + float(reward), terminated or truncated
    return {"steps": model.num_timesteps, "cpu_s": seconds, "return": total / EPISODES, "training": curve}


def run_one(arguments: argparse.Namespace) -> None:
    experiment = EXPERIMENTS[arguments.name]
    overrides = [override.replace("EXPERT", json.dumps(arguments.expert)) for override in experiment.overrides]
    folder = Path("runs", "benchmark", f"{arguments.name}-{arguments.seed}")
    resumes = arguments.library == OURS and folder.exists()
    train = run_ours if arguments.library == OURS else run_theirs
    result = train(EXAMPLES / f"{experiment.example}.yaml", [*overrides, f"seed={arguments.seed}", f"run_dir={folder}"])
    if resumes:
        del result["cpu_s"]
    with arguments.results.open("a") as file:
        print(json.dumps(dict(name=arguments.name, library=arguments.library, seed=arguments.seed) | result), file=file)


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(arguments: argparse.Namespace) -> None:
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for name, seed in itertools.product(arguments.names, arguments.seeds):
        if "EXPERT" in str(EXPERIMENTS[name].overrides) and not arguments.expert:
            sys.exit(f"{name} needs --expert, a Pendulum file that RLlib wrote.")
        for library in [arguments.library] if arguments.library else EXPERIMENTS[name].libraries:
            done = [(run["name"], run["library"], run["seed"]) for run in read_results(arguments.results)]
            if (name, library, seed) not in done:
                print(f"{time.strftime('%H:%M:%S')} {name}, {library}, seed {seed}", flush=True)
                command = [__file__, "--results", arguments.results, "one", name, library, str(seed), arguments.expert]
                subprocess.run([sys.executable, *command], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def report(arguments: argparse.Namespace) -> None:
    groups = defaultdict(list)
    for result in sorted(read_results(arguments.results), key=lambda result: result["seed"]):
        groups[result["name"], result["library"]].append(result)
    print("| run | library | steps | return | CPU seconds |\n| --- | --- | --- | --- | --- |")
    for name, library in itertools.product(EXPERIMENTS, (OURS, THEIRS)):
        if runs := groups[name, library]:
            cells = [
                " / ".join(f"{run[key]:,.0f}" if key in run else "?" for run in runs)
                for key in ("steps", "return", "cpu_s")
            ]
            print(f"| {' | '.join([name, library, *cells])} |")
    for name in EXPERIMENTS:
        ours, theirs = ([run["cpu_s"] for run in groups[name, who] if "cpu_s" in run] for who in (OURS, THEIRS))
        if ours and theirs:
            print(f"{name}: {statistics.fmean(theirs) / statistics.fmean(ours):.2f} times as fast as {THEIRS}")
    if arguments.images:
        for figure, panels in FIGURES.items():
            curve = "evaluations" if figure == "evaluations" else "training"
            if measured := {title: names for title, names in panels.items() if groups[names[0], OURS]}:
                draw(measured, curve, groups, arguments.images / f"training-{figure}.png")


def draw(panels: dict[str, list[str]], curve: str, groups: dict[Any, list[Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns, rows = min(len(panels), 2), (len(panels) + 1) // 2
    figure = Figure(figsize=(4.5 * columns, 2.8 * rows), layout="constrained")
    for place, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        lines = [key for key in itertools.product(names, (OURS, THEIRS)) if groups[key] and curve in groups[key][0]]
        for colour, (name, library) in enumerate(lines):
            for index, result in enumerate(groups[name, library]):
                label = None if index else name if library == OURS and len(names) > 1 else library
                axes.plot(*zip(*result[curve], strict=True), color=f"C{colour}", linewidth=1, label=label)
        axes.set(title=title, xlabel="steps", ylabel="mean return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        if len(lines) > 1:
            axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results") / "training.jsonl")
    commands = parser.add_subparsers(required=True)

    many = commands.add_parser("run", help="train, and add to the results")
    many.add_argument("names", nargs="+", choices=EXPERIMENTS)
    many.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    many.add_argument("--library", choices=(OURS, THEIRS), help="only this one")
    many.add_argument("--expert", default="", help="an RLlib file of Pendulum, with normalised actions")
    many.set_defaults(command=run)

    table = commands.add_parser("report", help="print the results as a table")
    table.add_argument("--images", type=Path, help="a folder to draw the curves in")
    table.set_defaults(command=report)

    one = commands.add_parser("one")
    for name, kind in dict(name=str, library=str, seed=int, expert=str).items():
        one.add_argument(name, type=kind)
    one.set_defaults(command=run_one)

    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
