import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/**
 * Stands in for Confluent Cloud's limits. A topic with "small" in its name has a ceiling of 8 MiB on a record, and one
 * with "fixed" may not choose how leaders are elected.
 */
public class TopicPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        Map<String, String> settings = request.configs();
        int size = Integer.parseInt(settings.getOrDefault("max.message.bytes", "0"));
        if (request.topic().contains("small") && size > 8 << 20
                || request.topic().contains("fixed") && settings.containsKey("unclean.leader.election.enable")) {
            throw new PolicyViolationException("this setting is not allowed");
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
