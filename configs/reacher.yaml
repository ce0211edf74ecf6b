env: standin:reacher
target_return: 30
