import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;

/** The workloads of workloads.py on Curator. Its "processes" are sessions in one JVM, warmed up for 4 s. */
public class CuratorBench {
    public static void main(String[] arguments) throws Exception {
        int sessions = Integer.parseInt(arguments[1]), tasks = Integer.parseInt(arguments[2]);
        boolean oneName = Boolean.parseBoolean(arguments[3]);
        long hold = Long.parseLong(arguments[4]), rest = Long.parseLong(arguments[5]);
        double seconds = Double.parseDouble(arguments[6]);
        long begin = System.nanoTime() + 4_000_000_000L, end = begin + (long) (seconds * 1e9);
        var inside = new AtomicIntegerArray(sessions * tasks);
        var cycles = new AtomicInteger();
        List<Long> waits = Collections.synchronizedList(new ArrayList<>());
        var threads = new ArrayList<Thread>();
        for (int session = 0; session < sessions; session++) {
            var client = CuratorFrameworkFactory.newClient(arguments[0], new RetryOneTime(100));
            client.start();
            for (int task = 0; task < tasks; task++) {
                int slot = oneName ? 0 : session * tasks + task;
                var lock = new InterProcessMutex(client, "/curator/name" + slot);
                threads.add(new Thread(() -> {
                    try {
                        for (long asked = System.nanoTime(); asked < end; asked = System.nanoTime()) {
                            lock.acquire();
                            long now = System.nanoTime();
                            if (inside.getAndSet(slot, 1) != 0) throw new IllegalStateException("two holders");
                            if (now > begin) waits.add(now - asked);
                            if (now > begin && now < end) cycles.incrementAndGet();
                            if (hold >= 0) Thread.sleep(hold);
                            inside.set(slot, 0);
                            lock.release();
                            if (rest > 0) Thread.sleep(rest);
                        }
                    } catch (Exception error) {
                        error.printStackTrace();
                        System.exit(1);
                    }
                }));
            }
        }
        threads.forEach(Thread::start);
        for (var thread : threads) thread.join();
        Collections.sort(waits);
        System.out.println(cycles.get() / seconds + " " + waits.get(waits.size() * 99 / 100) / 1e6);
        System.exit(0);
    }
}
