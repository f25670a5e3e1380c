import java.nio.ByteBuffer;
import java.util.HashMap;

public class Grow {
  static final HashMap<Integer, Object> sessions = new HashMap<>();

  public static void main(String[] args) throws Exception {
    System.out.println("ready");
    System.in.read();
    for (int id = 0; id < 1_000_000; id++) {
      sessions.put(id, id % 1000 == 0 ? ByteBuffer.allocateDirect(65536) : ("session " + id).repeat(8));
    }
    System.out.println("done");
    System.in.read();
  }
}
