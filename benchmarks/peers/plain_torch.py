"""What a researcher writes by hand: TD(λ) on autograd."""

import torch


class PlainTDLambda:
    def __init__(self, head, optimizer, gamma, lam):
        self.head, self.optimizer, self.gamma, self.lam = head, optimizer, gamma, lam
        self.traces = [torch.zeros_like(p) for p in head.parameters()]

    def step(self, obs, reward, next_obs, terminated, truncated=False):
        value = self.head(torch.as_tensor(obs)[None]).squeeze()
        with torch.no_grad():
            next_value = 0.0 if terminated else self.head(torch.as_tensor(next_obs)[None]).squeeze()
            error = reward + self.gamma * next_value - value
        return self.learn(value, error, terminated or truncated)

    def learn(self, value, error, ends_episode):
        self.optimizer.zero_grad()
        value.backward()
        for parameter, trace in zip(self.head.parameters(), self.traces, strict=True):
            trace.mul_(self.gamma * self.lam).add_(parameter.grad)
            parameter.grad = -error * trace
            if ends_episode:
                trace.zero_()
        self.optimizer.step()
        return error.item()


class PlainSarsaLambda(PlainTDLambda):
    def step(self, obs, reward, next_obs, terminated, *, action, next_action):
        value = self.head(torch.as_tensor(obs)[None])[0, action]
        with torch.no_grad():
            next_value = 0.0 if terminated else self.head(torch.as_tensor(next_obs)[None])[0, next_action]
            error = reward + self.gamma * next_value - value
        return self.learn(value, error, terminated)
