import java.util.ArrayList;
import java.util.List;
import java.util.zip.Deflater;

/** Compresses with Deflaters, and in archive never ends them. */
public class Planted {
  static final List<Deflater> open = new ArrayList<>();
  static final byte[] page = new byte[4096], packed = new byte[4096];

  static void compress(Deflater deflater) {
    deflater.setInput(page);
    deflater.finish();
    deflater.deflate(packed);
  }

  static void respond() {
    Deflater deflater = new Deflater();
    compress(deflater);
    deflater.end();
  }

  static void archive() {
    Deflater deflater = new Deflater();
    compress(deflater);
    open.add(deflater);
  }

  public static void main(String[] args) {
    for (int request = 0; request < 10_000; request++) {
      respond();
      if (request % 20 == 0) archive();
    }
  }
}
