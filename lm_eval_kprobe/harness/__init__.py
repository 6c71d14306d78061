"""The only code that imports lm_eval: registration, the task class and the backend."""
