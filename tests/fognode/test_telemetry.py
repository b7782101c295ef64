import math
import mmap
import os
import threading
import time

import pytest

from fognode.telemetry.cgroup import Cgroup
from fognode.telemetry.counters import CounterReader, compute_traffic_delta
from fognode.telemetry.processor import ProcessorSensors
from fognode.telemetry.sampler import TelemetrySampler
from fognode.telemetry.thread_group import ThreadGroup
from fognode.telemetry.timed_lock import TimedLock
from pipelines.runtime_metrics import FAIR_METRICS, ThrottlingFlag
from tests.waiting import wait_until


def test_traffic_delta_ignores_removed_and_reset_interfaces():
    previous = {"eth0": (100, 50), "usb0": (9000, 9000), "wg0": (500, 500)}
    current = {"eth0": (130, 60), "wg0": (0, 0), "new": (7, 7)}
    assert compute_traffic_delta(previous, current) == (30, 10)
    assert all(map(math.isnan, compute_traffic_delta({}, {})))


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def wait_for_sample(telemetry, condition=lambda sample: True):
    started_at = time.monotonic()

    def find_sample():
        samples = (entry.sample for entry in telemetry.get_samples_since(started_at))
        return next(filter(condition, samples), None)

    return wait_until(find_sample)


def test_processor_sensors_on_pi_ignore_process_probes(tmp_path):
    write_files(
        tmp_path,
        {
            "class/thermal/thermal_zone0/type": "cpu-thermal\n",
            "class/thermal/thermal_zone0/temp": "61322\n",
            "class/hwmon/hwmon1/name": "w1_slave_temp\n",
            "class/hwmon/hwmon1/temp1_input": "118000\n",
            "class/hwmon/hwmon2/name": "nvme\n",
            "class/hwmon/hwmon2/temp1_input": "70000\n",
            "devices/platform/soc/soc:firmware/get_throttled": "5000c\n",
        },
    )
    reading = ProcessorSensors(tmp_path).read_sensors()
    assert reading.temperature_c == 61.322
    assert reading.throttling_flags == (
        ThrottlingFlag.THROTTLED | ThrottlingFlag.SOFT_TEMPERATURE_LIMIT
    )


def test_processor_sensors_without_files_are_missing(tmp_path):
    reading = ProcessorSensors(tmp_path).read_sensors()
    assert math.isnan(reading.temperature_c)
    assert math.isnan(reading.throttling_flags)


@pytest.mark.parametrize(
    "contents",
    [
        {
            "proc/self/cgroup": "0::/system.slice/agent.service\n",
            "sys/fs/cgroup/system.slice/memory.max": "1000\n",
            "sys/fs/cgroup/system.slice/memory.current": "700\n",
            "sys/fs/cgroup/system.slice/memory.stat": "active_file 9\ninactive_file 100\n",
            "sys/fs/cgroup/system.slice/agent.service/memory.max": "max\n",
            "sys/fs/cgroup/system.slice/agent.service/cpu.stat": (
                "usage_usec 3000000\nthrottled_usec 500000\n"
            ),
        },
        {
            "proc/self/cgroup": "4:memory:/docker/a1\n2:cpu,cpuacct:/docker/a1\n0::/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
            "sys/fs/cgroup/cpuacct/cpuacct.usage": "3000000000\n",
            "sys/fs/cgroup/cpu/cpu.stat": "nr_throttled 4\nthrottled_time 500000000\n",
        },
    ],
    ids=["version 2 with a limit on the parent", "version 1 in a container"],
)
def test_cgroup_reads_limit_working_set_and_cpu(tmp_path, contents):
    write_files(tmp_path, contents)
    cgroup = Cgroup.find_current(tmp_path)
    assert (cgroup.memory_limit_bytes, cgroup.read_working_set_bytes()) == (1000, 600)
    assert cgroup.cpu_s.read_value() == pytest.approx(3)
    assert cgroup.throttled_s.read_value() == pytest.approx(0.5)


def test_cgroup_absent_has_no_limit(tmp_path):
    assert math.isnan(Cgroup.find_current(tmp_path).read_working_set_bytes())


def test_sampler_with_blocked_sensor_keeps_sampling(tmp_path):
    write_files(tmp_path, {"class/thermal/thermal_zone0/type": "cpu-thermal"})
    os.mkfifo(sensor_path := tmp_path / "class/thermal/thermal_zone0/temp")
    with TelemetrySampler(sensors=ProcessorSensors(tmp_path)) as telemetry:
        assert math.isnan(wait_for_sample(telemetry).temperature_c)
        sensor_path.write_text("55000")
        sample = wait_for_sample(telemetry, lambda sample: sample.temperature_c == 55)
    assert sample.temperature_is_simulated == 0
    assert min(sample.memory_bytes, sample.memory_headroom_bytes) > 1e6


def test_sampler_marks_simulated_temperature():
    with TelemetrySampler(lambda: 91.0) as telemetry:
        sample = wait_for_sample(telemetry)
    assert (sample.temperature_c, sample.temperature_is_simulated) == (91, 1)
    assert math.isnan(telemetry.get_fair_metrics()[0, FAIR_METRICS.index("temperature_c")])


def test_sampler_after_backward_clock_step_reports_new_samples(monkeypatch):
    with TelemetrySampler() as telemetry:
        wait_for_sample(telemetry)
        latest = telemetry.get_samples_since(0)[0]
        monkeypatch.setattr(time, "time", lambda: 1000.0)
        wait_until(
            lambda: any(
                entry.unix_time == 1000
                for entry in telemetry.get_samples_since(latest.monotonic_time)
            )
        )


def test_memory_released_after_a_bundle_load_does_not_offset_a_leak():
    inference_lock, load_lock = TimedLock(), TimedLock()
    counters = CounterReader(inference_lock, load_lock)
    with load_lock:
        bundle_memory = mmap.mmap(-1, 50 << 20)
        bundle_memory.write(bytes(len(bundle_memory)))
    loaded = counters.read_sample()
    bundle_memory.close()
    released = counters.read_sample()
    assert loaded.memory_bytes - released.memory_bytes > 40e6
    assert (loaded.memory_growth_bytes, released.memory_growth_bytes) == (0, 0)


def test_sampler_counts_unfinished_task_as_inference_time():
    with TelemetrySampler() as telemetry, telemetry.inference_lock:
        sample = wait_for_sample(telemetry, lambda sample: sample.inference_percent > 80)
    assert sample.inference_cpu_percent < sample.inference_percent / 2


def test_thread_group_counts_running_and_finished_members_only():
    def compute_for(duration_s):
        deadline_s = time.thread_time() + duration_s
        while time.thread_time() < deadline_s:
            pass

    group = ThreadGroup()
    thread = threading.Thread(target=group.include_thread()(compute_for), args=(0.02,))
    thread.start()
    thread.join()
    compute_for(0.1)
    with group.include_thread():
        compute_for(0.02)
        assert 0.04 <= group.read_cpu_s() < 0.1


def test_timed_lock_separates_cpu_time_from_wall_time():
    lock = TimedLock()
    with lock:
        time.sleep(0.05)
        deadline_s = time.thread_time() + 0.02
        while time.thread_time() < deadline_s:
            pass
    totals = lock.read_totals()
    assert 0.02 <= totals.cpu_s <= totals.wall_s - 0.04
    assert lock.read_totals().wall_s == totals.wall_s
