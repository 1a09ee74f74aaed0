"""A Markdown file that is rewritten whenever there is news, with a log beside it."""

REHEARSAL = "**A rehearsal on the emulator at toy sizes. This is no GPU result.**"
# The log has them all.
MOST_FAILURES_SHOWN = 20


class Document:
    def __init__(self, folder, name, title, rehearse):
        self.path, self.rehearse = folder / f"{name}.md", rehearse
        self.log = open(folder / f"{name}.log", "w", buffering=1)  # noqa: SIM115
        self.opening = [f"# {title}", *([REHEARSAL] if rehearse else [])]
        self.results, self.failures = [], []
        self.say("\n".join(self.opening))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.log.close()

    def say(self, text):
        print(text, flush=True)
        print(text, file=self.log)

    def note(self, paragraph):
        self.opening.append(paragraph)
        self.say(paragraph)
        self.write()

    def fail(self, title, details):
        self.failures.append((title, details))
        self.say(f"FAILED: {title}")
        if len(self.failures) <= MOST_FAILURES_SHOWN:
            self.say(details)
        else:
            print(details, file=self.log)
        self.write()

    def show(self, *results):
        self.results = results
        self.write()

    def summary(self):
        failed = [f"- FAILED: {title}" for title, _ in self.failures[:MOST_FAILURES_SHOWN]]
        return "\n\n".join([*self.opening, *self.results, "\n".join(failed)]).rstrip()

    def write(self):
        shown = self.failures[:MOST_FAILURES_SHOWN]
        failures = [f"## FAILED: {title}\n\n````\n{text.rstrip()}\n````" for title, text in shown]
        self.path.write_text("\n\n".join([*self.opening, *self.results, *failures]) + "\n")
