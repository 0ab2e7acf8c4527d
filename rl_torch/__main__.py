from rl_torch.cli import main

main()
