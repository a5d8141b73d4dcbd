"""Lines and scripts of the kinds that public guides use, and what they leave behind.

An NVTX range stands in for cudaProfilerApi, which needs a GPU. `make test` runs COMMON, and
`make test-versions` runs RARER too.
"""

import socket

from prefix.comparison import EXISTS, Difference, Outcome, Row

FIRST_HOT, SECOND_HOT = ({"hot", f"inside {number}", "step"} for number in (1, 2))
JOB_CONTINUES = "A job is ended only when the line asks for it with --kill."

COMMON = [
    Row(
        "a Slurm script with statistics and an export",
        """
        SLURM_JOBID=81
        $DSW nsys profile --trace=cuda,cublas,osrt,nvtx --stats=true --sample=none \
            --export=sqlite -o profile.$SLURM_JOBID job range=load range=fit exit=7
        code=$?
        nsys stats --force-export=true -r nvtx_sum profile.81.nsys-rep | grep -q fit && exit $code
        """,
        Outcome(7, {"profile.81.nsys-rep": {"load", "fit"}, "profile.81.sqlite": {"load", "fit"}}),
    ),
    Row(
        "Megatron and NeMo record one range after the warm-up",
        """
        $DSW nsys profile -s none -t nvtx,cuda -o ./gpt --force-overwrite true \
            --capture-range=nvtx -p hot --capture-range-end=stop \
            job range=warm-up steady=0.5 hot=0.1 hot=0.1 touch=trained 2>&1 | tee train.log
        """,
        Outcome(0, {"gpt.nsys-rep": FIRST_HOT, "trained": EXISTS, "train.log": EXISTS}),
    ),
    Row(
        "a vLLM server records each benchmark and is interrupted",
        """
        set -m
        $DSW nsys profile --trace-fork-before-exec=true --cuda-graph-trace=node -o server \
            --capture-range=nvtx -p hot --capture-range-end repeat job trap=3 pid=up serve=never &
        for file in up go-1 done-1 go-2 done-2; do
            case $file in go-*) touch $file;; *) until [ -e $file ]; do sleep 0.1; done;; esac
        done
        rm up go-? done-?
        kill -INT $!
        wait $!
        """,
        Outcome(3, {"server.1.nsys-rep": FIRST_HOT, "server.2.nsys-rep": SECOND_HOT}),
    ),
    Row(
        "SGLang records after a delay and for a duration",
        """
        $DSW nsys profile --trace-fork-before-exec=true --cuda-graph-trace=node -o sglang.out \
            --delay 4 --duration 2 job range=load until=sglang.out.run/segment-001.nsys-rep
        """,
        Outcome(143, {"sglang.out.nsys-rep": {"step"}}),
        Difference(JOB_CONTINUES, Outcome(0, {"sglang.out.nsys-rep": {"step"}}), says="--kill"),
    ),
    Row(
        "TensorRT-LLM leaves the end of the range to nsys",
        """
        TLLM_PROFILE_START_STOP=100-150 $DSW nsys profile -o trace -f true -t 'cuda,nvtx' \
            -c nvtx -p hot --cuda-graph-trace node -e FIRST=a,SECOND=b \
            sh -c 'exec job touch=$FIRST$SECOND hot=0.1 until=trace.run/segment-001.nsys-rep'
        """,
        Outcome(143, {"trace.nsys-rep": FIRST_HOT, "ab": EXISTS}),
        Difference(
            JOB_CONTINUES, Outcome(0, {"trace.nsys-rep": FIRST_HOT, "ab": EXISTS}), says="--kill"
        ),
    ),
    Row(
        "a duration counts from the start of the range",
        """
        $DSW nsys profile -c nvtx -p hot -d 2 --kill sigterm -o out job trap=3 steady=4 hot=600
        """,
        Outcome(3, {"out.nsys-rep": FIRST_HOT}),
    ),
    Row(
        "a wrapper records rank 0 only",
        """
        export SLURM_JOB_ID=81 LOCAL_WORLD_SIZE=2 WORLD_SIZE=2
        LOCAL_RANK=1 RANK=1 job until=joined touch=answered &
        LOCAL_RANK=0 RANK=0 $DSW nsys profile --trace cuda,nvtx \
            --output $PWD/job%q{SLURM_JOB_ID}_rank%q{RANK}_%q{HOSTNAME}.nsys-rep \
            job range=rank-0 touch=joined steady=0.1 until=answered
        """,
        Outcome(
            0,
            {
                "job81_rank0_%q{HOSTNAME}.nsys-rep": {"rank-0", "step"},
                "joined": EXISTS,
                "answered": EXISTS,
            },
        ),
    ),
    Row(
        "the output is named after a source folder",
        """
        mkdir bench; touch bench/main.py
        $DSW nsys profile -o bench job range=work
        """,
        Outcome(0, {"bench.nsys-rep": {"work"}, "bench/main.py": EXISTS}),
    ),
    Row(
        "the job makes, fills and clears a folder with the output's name",
        """
        $DSW nsys profile -o exp sh -c 'mkdir exp && job range=work touch=exp/old && rm -r exp &&
            mkdir exp && touch exp/results'
        """,
        Outcome(0, {"exp.nsys-rep": {"work"}, "exp/results": EXISTS}),
    ),
    Row(
        "a second run finds the checkpoints of the first",
        """
        $DSW nsys profile -o exp -f true sh -c 'mkdir -p exp; job range=first touch=exp/checkpoint'
        $DSW nsys profile -o exp -f true sh -c 'test -e exp/checkpoint && job range=second'
        """,
        Outcome(0, {"exp.nsys-rep": {"second"}, "exp/checkpoint": EXISTS}),
    ),
]

RARER = [
    Row(
        "no output is named",
        "$DSW nsys profile job range=first && $DSW nsys profile job range=second",
        Outcome(0, {"report1.nsys-rep": {"first"}, "report2.nsys-rep": {"second"}}),
    ),
    Row(
        "a Ray worker names its output by process id",
        """
        $DSW nsys profile -t cuda,cublas,nvtx -o 'worker_%h_pid%p' --stop-on-exit=true \
            --cuda-graph-trace=node job range=work
        """,
        Outcome(0, {f"worker_{socket.gethostname()}_pid#.nsys-rep": {"work"}}),
    ),
    Row(
        "a PyTorch line with Python sampling",
        """
        $DSW nsys profile --trace=cuda,nvtx,osrt --python-sampling=true --python-backtrace=cuda \
            --cudabacktrace=all --cuda-memory-usage true -w true -x true -o train job range=work
        """,
        Outcome(0, {"train.nsys-rep": {"work"}}),
    ),
    Row(
        "a range whose name is not registered",
        """
        $DSW nsys profile -c nvtx -p 'iteration@*' -e NSYS_NVTX_PROFILER_REGISTER_ONLY=0 \
            --capture-range-end=stop -o out job range=warm-up range=iteration range=after
        """,
        Outcome(0, {"out.nsys-rep": {"iteration"}}),
    ),
    Row(
        "the line asks to end the job after two ranges",
        """
        $DSW nsys profile -c nvtx -p hot --capture-range-end=repeat-shutdown:2 --export=sqlite \
            -o out job trap=3 hot=0.1 steady=1 hot=0.1 until=never
        """,
        Outcome(
            3,
            {f"out.1.{kind}": FIRST_HOT for kind in ("nsys-rep", "sqlite")}
            | {f"out.2.{kind}": SECOND_HOT for kind in ("nsys-rep", "sqlite")},
        ),
    ),
    Row(
        "the range never comes",
        "$DSW nsys profile -c nvtx -p hot -o out job steady=0.2 exit=7",
        Outcome(7, {}),
    ),
    Row(
        "a launcher starts ranks that fork",
        """
        $DSW nsys profile --trace-fork-before-exec=true -o ranks \
            sh -c 'job range=rank-0 fork=loader & job range=rank-1 & wait'
        """,
        Outcome(0, {"ranks.nsys-rep": {"rank-0", "rank-1", "loader"}}),
    ),
    Row(
        "the job crashes",
        "ulimit -c 0; $DSW nsys profile -o out sh -c 'job range=work; exec job kill=11'",
        Outcome(139, {"out.nsys-rep": {"work"}}),
    ),
    Row(
        "the job leaves a process behind",
        """
        $DSW nsys profile -o out sh -c 'setsid sh -c "sleep 2; job range=late" & job range=main'
        """,
        Outcome(0, {"out.nsys-rep": {"main", "late"}}),
    ),
    Row(
        "an old suffix, a folder with a space, and statistics afterwards",
        """
        mkdir 'my logs'
        $DSW nsys profile -t nvtx --output='my logs/quick.qdrep' job range=work
        nsys stats -r nvtx_sum 'my logs/quick.nsys-rep' | grep -q work
        """,
        Outcome(0, {"my logs/quick.nsys-rep": {"work"}, "my logs/quick.sqlite": {"work"}}),
    ),
    Row(
        "flags come from a file, and the job reads its input",
        """
        printf '%s\\n' '--trace=nvtx' '--output=listed' > flags
        echo range=piped | $DSW nsys profile --command-file=flags xargs job
        """,
        Outcome(0, {"listed.nsys-rep": {"piped"}, "flags": EXISTS}),
    ),
    Row(
        "a report exists and there is no -f",
        "nsys profile -o out job range=old; $DSW nsys profile -o out job range=new",
        Outcome(0, {"out.nsys-rep": {"old"}}),
    ),
    Row(
        "the same line is run again without -f",
        "$DSW nsys profile -o out job range=old; $DSW nsys profile -o out job touch=ran",
        Outcome(0, {"out.nsys-rep": {"old"}, "ran": EXISTS}),
        Difference(
            "Plain nsys runs the job and leaves its report in TMPDIR, which would waste a pause.",
            Outcome(125, {"out.nsys-rep": {"old"}}),
            says="-f true",
        ),
    ),
]
