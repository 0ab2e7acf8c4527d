"""The book's boxes, written directly on a flat weight vector. Nothing here uses the package's methods."""

import copy

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Model:
    """q(s, a; w) and its gradient. `bootstrap` is None for state values."""

    def __init__(self, head, bootstrap=None):
        self.head, self.bootstrap = copy.deepcopy(head), bootstrap
        self.w = parameters_to_vector(head.parameters()).detach().numpy().copy()

    def _outputs(self, obs, w=None):
        vector_to_parameters(torch.tensor(self.w if w is None else w), self.head.parameters())
        return self.head(torch.tensor(obs)[None]).reshape(-1)

    def values(self, obs, w=None):
        return self._outputs(obs, w).detach().numpy()

    def q(self, s, w=None):
        return self.values(s.obs, w)[s.action if self.bootstrap else 0]

    def _gradient(self, output):
        return parameters_to_vector(torch.autograd.grad(output, list(self.head.parameters()))).numpy()

    def gradient(self, s):
        return self._gradient(self._outputs(s.obs)[s.action if self.bootstrap else 0])

    def _next(self, s, w=None):
        values = self._outputs(s.next_obs, w)
        if s.terminated or not self.bootstrap:
            return values[0] * (not s.terminated)
        if self.bootstrap == "sarsa":
            return s.next_ratio * values[s.next_action]
        return values.amax() if self.bootstrap == "max" else values @ torch.tensor(s.next_probs)

    def next_value(self, s, w=None):
        return self._next(s, w).item()

    def next_gradient(self, s):
        return self._gradient(self._next(s))

    def is_greedy(self, obs, action):
        return self.bootstrap != "max" or self.values(obs)[action] == self.values(obs).max()

    def weight(self, s):
        return 1.0 if self.bootstrap else s.ratio


def td_lambda(m, episodes, alpha, gamma, lam, replacing=False, beta=0.0, emphatic=False, move=None):
    average = 0.0
    for episode in episodes:
        z, greedy, follow_on, last_ratio = 0 * m.w, True, 0.0, 0.0
        for s in episode:
            delta, g = s.reward - average + gamma * m.next_value(s) - m.q(s), m.gradient(s)
            follow_on = gamma * (s.ratio if m.bootstrap else last_ratio) * follow_on + 1
            emphasis, last_ratio = lam + (1 - lam) * follow_on if emphatic else 1.0, s.ratio
            z = gamma * lam * s.ratio * greedy * z
            z = np.where(g != 0, m.weight(s), z) if replacing else z + emphasis * m.weight(s) * g
            greedy = m.is_greedy(s.next_obs, s.next_action)
            m.w = m.w + (move(delta, z, g) if move else alpha * delta * z)
            average += beta * m.weight(s) * delta
    return m.w


def n_step(m, episodes, alpha, gamma, n, beta=0.0):
    average = 0.0
    for episode in episodes:
        end, greedy = len(episode), {}
        for t in range(end + n - 1):
            if t < end:
                greedy[t + 1] = m.is_greedy(episode[t].next_obs, episode[t].next_action)
            if (tau := t - n + 1) >= 0:
                stop = next(
                    (k for k in range(tau + 1, min(tau + n, end)) if not greedy[k]), min(tau + n, end)
                )
                target = sum(gamma ** (k - tau) * (episode[k].reward - average) for k in range(tau, stop))
                delta = target + gamma ** (stop - tau) * m.next_value(episode[stop - 1]) - m.q(episode[tau])
                ratio = m.weight(episode[tau]) * np.prod([s.ratio for s in episode[tau + 1 : stop]])
                m.w, average = (
                    m.w + alpha * ratio * delta * m.gradient(episode[tau]),
                    average + beta * ratio * delta,
                )
    return m.w


def lambda_return(m, steps, gamma, lam, w_of=lambda k: None):
    """Equation 12.9: a weighted mean of n-step returns. `w_of(k)` gives the weights of step k's bootstrap."""
    returns = [
        sum(gamma**k * steps[k].reward for k in range(n)) + gamma**n * m.next_value(steps[n - 1], w_of(n - 1))
        for n in range(1, len(steps) + 1)
    ]
    return (1 - lam) * sum(lam**k * g for k, g in enumerate(returns[:-1])) + lam ** (
        len(steps) - 1
    ) * returns[-1]


def offline_lambda_return(m, episodes, alpha, gamma, lam):
    for episode in episodes:
        targets = [lambda_return(m, episode[t:], gamma, lam) for t in range(len(episode))]
        for s, target in zip(episode, targets, strict=True):
            m.w = m.w + alpha * (target - m.q(s)) * m.gradient(s)
    return m.w


def truncated_lambda_return(m, episodes, alpha, gamma, lam, n):
    for episode in episodes:
        for t, s in enumerate(episode):
            m.w = m.w + alpha * (lambda_return(m, episode[t : t + n], gamma, lam) - m.q(s)) * m.gradient(s)
    return m.w


def online_lambda_return(m, episodes, alpha, gamma, lam):
    """Section 12.4: at each horizon, all of the episode's updates are made again."""
    for episode in episodes:
        finals = [m.w]
        for horizon in range(1, len(episode) + 1):
            w = finals[0]
            for t, s in enumerate(episode[:horizon]):
                target = lambda_return(
                    m, episode[t:horizon], gamma, lam, lambda k, t=t, finals=finals: finals[t + k]
                )
                w = w + alpha * (target - m.q(s, w)) * m.gradient(s)
            finals.append(w)
        m.w = finals[-1]
    return m.w


def tdrc(m, h, episodes, alpha, alpha_h, gamma, lam, beta):
    """Elelimy et al.'s update, with the importance ratio on each step's own terms."""
    for episode in episodes:
        z_w, z_theta, z_h, greedy = 0 * m.w, 0 * h.w, 0.0, True
        for s in episode:
            delta, g, decay = (
                s.reward + gamma * m.next_value(s) - m.q(s),
                m.gradient(s),
                gamma * lam * s.ratio * greedy,
            )
            expected, rho = h.q(s), m.weight(s)
            z_w, z_theta, z_h = (
                decay * z_w + rho * g,
                decay * z_theta + rho * h.gradient(s),
                decay * z_h + rho * expected,
            )
            greedy = m.is_greedy(s.next_obs, s.next_action)
            m.w = m.w + alpha * (delta * z_w - rho * expected * g - z_h * (gamma * m.next_gradient(s) - g))
            h.w = h.w + alpha_h * (delta * z_theta - rho * expected * h.gradient(s) - beta * h.w)
    return m.w


def lstd(m, episodes, gamma, lam, epsilon):
    a, b = epsilon * np.eye(len(m.w)), 0 * m.w
    for episode in episodes:
        z = 0 * m.w
        for s in episode:
            z = gamma * lam * s.ratio * z + m.weight(s) * m.gradient(s)
            a, b = a + np.outer(z, m.gradient(s) - gamma * m.next_gradient(s)), b + s.reward * z
    return np.linalg.solve(a, b)


def swift_td(m, episodes, alpha, gamma, lam, theta, eta, decay):
    """In the paper's order, where a step sees only the new features and the reward."""
    beta, (h, h_old, h_tmp) = np.full(len(m.w), np.log(alpha)), np.zeros((3, len(m.w)))
    for episode in episodes:
        z, z_delta, z_bar, p = np.zeros((4, len(m.w)))
        v_old = v_delta = 0.0
        arrivals = [(m.gradient(episode[0]), 0.0), *((m.next_gradient(s), s.reward) for s in episode)]
        for number, (phi, reward) in enumerate(arrivals):
            v = m.w @ phi
            delta = reward + gamma * v - v_old
            change = delta * z - v_delta * z_delta
            m.w = m.w + change
            beta = np.clip(beta + theta * np.exp(-beta) * (delta - v_delta) * p, np.log(1e-10), np.log(eta))
            if number > 0:  # in a stream, a first state arrives with the last reward of the episode before
                h_old, h = h, h_tmp + delta * z_bar - v_delta * z_delta
            h_tmp, (z, p, z_bar) = h.copy(), (gamma * lam * trace for trace in (z, p, z_bar))
            if number == len(episode):
                break
            v_delta, tau, overlap = change @ phi, np.exp(beta) @ phi**2, z @ phi
            z_delta = min(1, eta / tau) * np.exp(beta) * phi
            z, p = z + z_delta * (1 - overlap), p + h_old * phi
            z_bar = z_bar + z_delta * (1 - overlap - z_bar * phi)
            h_tmp = h - h_old * phi * (z - z_delta) - h * z_delta * phi
            if tau > eta:
                beta = beta + phi**2 * np.log(decay)
                h, h_old, h_tmp, z_bar = (array * (phi == 0) for array in (h, h_old, h_tmp, z_bar))
            v_old = v
    return m.w
