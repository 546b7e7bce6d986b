"""The repair desk as an OpenEnv server. Run `pip install openenv`, and then `python server.py [PORT]`."""

# mypy: ignore-errors

import sys

import desk
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Dispatch(Action):
    send: str | None = None
    floor: int | None = None


class FaultReport(Observation):
    report: str


class RepairDesk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, task_id="assign", difficulty="easy"):
        # The problem follows from the seed, which is how every answer in a group gets the same one.
        self.report, self.right = desk.pose(task_id, difficulty, seed)
        return FaultReport(report=self.report)

    def step(self, action):
        is_right = action.model_dump(exclude_none=True, exclude={"metadata"}) == self.right
        return FaultReport(report=self.report, reward=float(is_right), done=True)

    @property
    def state(self):
        return State()


app = create_fastapi_app(RepairDesk, Dispatch, FaultReport, max_concurrent_envs=16)

if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 7860
    print(f"The repair desk is at http://127.0.0.1:{port}", flush=True)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")
