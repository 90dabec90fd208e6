"""Behaviour cloning into an actor with memory."""

import pytest
from learning import SMALL, advanced, build
from test_pairwise import RecurrentNetwork

from burgers_rl import UserError, load_policy, record, train

SENSORS = {"task": "sensors", "cells": 16, "step_count": 10}


def test_bc_sensors_task_learns_from_lqr():
    keys = {"demonstrations": 32, "n_envs": 32, "batch_size": 32, "val_range": "100:116"}
    progress = train("run", SENSORS | keys, algo="bc", teacher="lqr", steps=6400, progress=False)
    assert progress.rows[-1]["val_cost"] < 0.7 * progress.rows[0]["val_cost"]


def test_bc_dagger_resets_student_memory_for_each_episode():
    class CheckedNetwork(RecurrentNetwork):
        def remember(self, obs, memory):
            if (SMALL.sensing.steps_left(obs) == SMALL.step_count).all():
                initial_memories.append(memory)
            return super().remember(obs, memory)

    initial_memories, setup = [], {"teacher": load_policy("nudging", task=SMALL)}
    learner = build("bc", setup=setup, network=CheckedNetwork, dagger=True, demonstrations=1536)
    advanced(learner, 0.9, 0.5, 0.4)
    assert len(learner.demonstrations) == 1536  # one rollout by the teacher, two by the student
    assert all(memory is None for memory in initial_memories)


@pytest.mark.needs("minari")
def test_bc_recording_teacher_rejects_probe_dropout():
    record("zero", out="recording", overrides=SENSORS, range="200:202")
    with pytest.raises(UserError, match="probe_dropout has no effect with a recording"):
        train("run", SENSORS, algo="bc", teacher="recording", probe_dropout=0.5, steps=1)
