"""Print what mlagents-learn and mlagents-push-to-hf read in a run's folder, without a network."""

import json
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from mlagents.trainers.policy.checkpoint_manager import ModelCheckpoint, ModelCheckpointManager
from mlagents.trainers.training_status import GlobalTrainingStatus, StatusType
from mlagents.utils import push_to_hf

run, behavior, parameter = Path(sys.argv[1]), *sys.argv[2:]
GlobalTrainingStatus.load_state(str(run / "run_logs" / "training_status.json"))
state = GlobalTrainingStatus.get_parameter_state
kept = [ModelCheckpoint(**each) for each in ModelCheckpointManager.get_checkpoints(behavior)]
final = ModelCheckpoint(**state(behavior, StatusType.FINAL_CHECKPOINT))

push_to_hf._generate_config(run, "configuration.yaml")
card, metadata = push_to_hf._generate_model_card(run, "configuration.yaml", "someone/model")
push_to_hf._save_model_card(run, card, metadata)

read = {
    "steps": [each.steps for each in kept],
    "files": [f for each in [*kept, final] for f in [each.file_path, *each.auxillary_file_paths]],
    "elo": state(behavior, StatusType.ELO),
    "lesson": state(parameter, StatusType.LESSON_NUM),
    "metadata": metadata,
}
print(json.dumps(read))
