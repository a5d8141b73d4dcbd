"""`doctor` says beforehand what `attach` will see."""


def test_it_names_the_views_that_are_missing(machine):
    found = machine.doctor().has("attach", "ok", "will see GPU utilisation, Python stacks.")
    assert "No GPU metrics: they need the daemon and nsys." in found["message"]


def test_without_the_right_to_read_a_process_it_says_how_to_get_it(machine, box):
    """A process that cannot be dumped is as closed to an ordinary user as Yama makes any."""
    source, library = box.folder / "closed.c", box.folder / "closed.so"
    source.write_text(
        "#include <string.h>\n#include <sys/prctl.h>\n"
        "__attribute__((constructor)) void close_it(int count, char **words) {\n"
        '    if (count > 2 && !strcmp(words[2], "-S")) prctl(PR_SET_DUMPABLE, 0);\n}\n'
    )
    box.sh(f"gcc -shared -fPIC -o {library} {source}; chmod 1777 /run/tmp")
    report = machine.doctor(user=True, env={"LD_PRELOAD": str(library)})
    report.has("attach", "warning", "No Python stacks: no right to read", "SYS_PTRACE")
