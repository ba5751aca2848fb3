import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.retry.RetryOneTime;

/** Reads lines of "mutex|read|write MILLISECONDS|release", and answers true or false. Arguments: hosts, path. */
public class CuratorLocks {
    public static void main(String[] arguments) throws Exception {
        try (var client = CuratorFrameworkFactory.newClient(arguments[0], new RetryOneTime(100))) {
            client.start();
            var both = new InterProcessReadWriteLock(client, arguments[1]);
            Map<String, InterProcessMutex> locks = Map.of(
                "mutex", new InterProcessMutex(client, arguments[1]), "read", both.readLock(), "write", both.writeLock());
            for (var input = new Scanner(System.in); input.hasNext();) {
                var lock = locks.get(input.next());
                var order = input.next();
                if (order.equals("release")) lock.release();
                System.out.println(order.equals("release") || lock.acquire(Long.parseLong(order), TimeUnit.MILLISECONDS));
            }
        }
    }
}
