import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.*;
import java.security.MessageDigest;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.*;

/**
 * Stands in for MSK in eu-west-1. It checks a token's Signature Version 4 without any of Amazon's code.
 *
 * <p>The secret of the key ID is "hush/ID". An ID of the form "ASIA" and a Unix time expires then, and needs the session
 * token "hush +/=ID".
 */
public class MskIam implements AuthenticateCallbackHandler {
    private static final String HOST = "kafka.eu-west-1.amazonaws.com";

    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback validation) {
                try {
                    validation.token(validate(validation.tokenValue()));
                } catch (Exception refusal) {
                    System.err.println("MskIam refused a token: " + refusal);
                    validation.error("invalid_token", null, null);
                }
            }
        }
    }

    private static Token validate(String token) throws Exception {
        URI url = new URI(new String(Base64.getUrlDecoder().decode(token), UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) {
            query.put(pair.split("=")[0], URLDecoder.decode(pair.split("=")[1], UTF_8));
        }
        require(!token.contains("=") && url.toString().startsWith("https://" + HOST + "/?"), "form");
        require(query.get("Action").equals("kafka-cluster:Connect") && query.remove("User-Agent") != null, "action");

        String signature = query.remove("X-Amz-Signature"), date = query.get("X-Amz-Date");
        String id = query.get("X-Amz-Credential").split("/")[0];
        String scope = date.substring(0, 8) + "/eu-west-1/kafka-cluster/aws4_request";
        String sorted = query.entrySet().stream()
                .map(pair -> pair.getKey() + "=" + URLEncoder.encode(pair.getValue(), UTF_8).replace("+", "%20"))
                .collect(Collectors.joining("&"));
        String request = String.join("\n", "GET", "/", sorted, "host:" + HOST, "", "host", sha256(""));
        byte[] key = ("AWS4hush/" + id).getBytes(UTF_8);
        for (String part : scope.split("/")) {
            key = hmac(key, part);
        }
        byte[] expected = hmac(key, String.join("\n", "AWS4-HMAC-SHA256", date, scope, sha256(request)));
        require(HexFormat.of().formatHex(expected).equals(signature), "signature");

        long start = OffsetDateTime.parse(date, DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX")).toEpochSecond();
        long end = start + Long.parseLong(query.get("X-Amz-Expires"));
        if (id.startsWith("ASIA")) {
            require(("hush +/=" + id).equals(query.get("X-Amz-Security-Token")), "session token");
            end = Math.min(end, Long.parseLong(id.substring(4)));
        }
        require(Instant.now().getEpochSecond() < end, "expiry");
        return new Token(token, Set.of(), end * 1000, "app", start * 1000);
    }

    private static void require(boolean holds, String what) {
        if (!holds) throw new IllegalArgumentException(what);
    }

    private static String sha256(String text) throws Exception {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws Exception {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(UTF_8));
    }

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}
}
