"""How a request is turned down."""


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def to_json(self) -> dict[str, object]:
        kind = {404: "NotFoundError", 500: "InternalServerError"}.get(self.status, "BadRequestError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}
