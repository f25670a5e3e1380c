sessions = {}
input("ready\n")
for number in range(1_000_000):
    sessions[number] = {"name": f"session {number}"} if number % 1000 else b"x" * 65536
input("done\n")
