"""The task as stable-baselines3 and Gymnasium environments. Importing this registers the ids."""

import gymnasium

IDS: dict[str, dict[str, object]] = {
    "Burgers-v2": {},
    "BurgersFine-v2": {"cells": 128},
    "Burgers2D-v2": {"cells": (32, 32), "viscosity": 0.02},
    "Burgers-v1": {"v1_defaults": True},
    "BurgersFine-v1": {"v1_defaults": True, "cells": 128},
    "Burgers2D-v1": {"v1_defaults": True, "cells": (32, 32)},
    "Burgers-v0": {"book_defaults": True},
    "BurgersFine-v0": {"book_defaults": True, "cells": 128, "diffusion_substeps": 4},
    "Burgers2D-v0": {"book_defaults": True, "cells": (32, 32)},
}

for _id, _settings in IDS.items():
    gymnasium.register(
        _id,
        entry_point="burgers_rl.envs.gym:BurgersGymEnv",
        vector_entry_point="burgers_rl.envs.gym:BurgersVectorEnv",
        kwargs=_settings,
    )
