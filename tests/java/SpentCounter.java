import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** Writes a snapshot in which a path has two sequence numbers left. Arguments: the data folder, the path. */
public class SpentCounter {
    public static void main(String[] arguments) throws Exception {
        var tree = new DataTree();
        tree.createNode(arguments[1], new byte[0], ZooDefs.Ids.OPEN_ACL_UNSAFE, 0, -1, 1, 1);
        tree.getNode(arguments[1]).stat.setCversion(Integer.MAX_VALUE - 2);
        tree.lastProcessedZxid = 1;
        var folder = new File(arguments[0]);
        new FileTxnSnapLog(folder, folder).save(tree, new ConcurrentHashMap<>(), true);
    }
}
